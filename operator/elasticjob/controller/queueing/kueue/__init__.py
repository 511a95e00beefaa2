"""Speaks to Kueue. No other package knows its objects' formats."""
