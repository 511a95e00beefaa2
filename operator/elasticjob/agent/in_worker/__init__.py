"""The agent's code that runs in the workers' own processes, and in the fork server that they are copied from."""
