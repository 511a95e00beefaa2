"""Forms, uses and aborts one round's process group. It runs in the worker's process."""
