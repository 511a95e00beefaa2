"""Compares two runs and says what to change. All of it is pure functions of their recordings."""
