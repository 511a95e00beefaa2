"""Startup hooks for every Python process in the trainer's container: torchrun, the workers, and any other."""
