"""The adapter for Lightning's `Trainer`, of `lightning` and of `pytorch_lightning`. It runs in the worker's process."""
