"""Decides which workers a job has, and which of them are in each round.

Rules never create a worker pod directly. They add names to `status.workers` (the roster) or drop names from it, and the
pods are then created and deleted to match. So a change and its cause are one status write, and an operator that dies at
any point finishes the work when it returns.
"""
