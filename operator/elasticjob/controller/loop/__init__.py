"""Runs one reconcile loop for each job. A rehearsal uses `passes` and `wakeups` too."""
