"""How an agent finds out that it can't reach another. It runs in a thread of the agent's process."""
