"""How the ranks of a new round come to hold the same state. It runs in the worker's process."""
