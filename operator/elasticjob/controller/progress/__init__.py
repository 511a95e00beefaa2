"""Follows how far a job has come, what holds it up, and how much of its time has gone to training."""
