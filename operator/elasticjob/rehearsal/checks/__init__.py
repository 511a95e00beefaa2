"""Compares two runs and says what to change, by pure functions of their recordings."""
