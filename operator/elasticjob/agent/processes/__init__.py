"""Starts, signals and talks to this node's workers. It runs in the agent's process."""
