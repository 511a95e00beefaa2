"""Observes a job's pods and other objects, and makes them match its status."""
