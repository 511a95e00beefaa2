"""The adapter for Hugging Face's `Trainer` and its subclasses. It runs in the worker's process."""
