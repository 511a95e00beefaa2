"""Sharded state and streams, on the real cluster."""
