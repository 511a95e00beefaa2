"""Detects that another agent is unreachable. It runs in a thread of the agent's process."""
