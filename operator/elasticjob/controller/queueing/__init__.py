"""Lets Kueue decide whether a job runs, and on how many nodes."""
