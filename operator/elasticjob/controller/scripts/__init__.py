"""Tracks what kind of script a Managed job runs and whether it saves checkpoints, and warns of risks."""
