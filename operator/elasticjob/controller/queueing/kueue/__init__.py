"""Reads and writes Kueue's objects. No other package knows their formats."""
