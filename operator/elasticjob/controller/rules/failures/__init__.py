"""The operator's rules for a failure: what caused it, whether it counts, and how long the retry waits."""
