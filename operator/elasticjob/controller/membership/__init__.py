"""Decides which workers a job has, and which of them are in each round.

Rules never create or delete a worker pod directly. They add names to the `roster` and drop names from it, and the
pods are then made to match. So a count and its cause are one write, and an operator that dies at any point finishes
the work when it returns.
"""
