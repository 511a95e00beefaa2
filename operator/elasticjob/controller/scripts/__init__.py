"""Follows what a Managed job's script turns out to be, whether it saves, and where it could go wrong."""
