"""Checkpoints, and the folders and buckets that hold them. It runs in the worker's process."""
