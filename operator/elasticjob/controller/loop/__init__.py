"""Runs one loop of passes for each job. A rehearsal uses `passes` and `wakeups` too."""
