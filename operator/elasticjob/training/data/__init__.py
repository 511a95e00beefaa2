"""Which samples each rank trains on in each step. It runs in the worker's process."""
