"""Finds what has caused a failure, whether it counts, and how long the retry waits."""
