"""One round's process group: forming it, talking over it and breaking it off. It runs in the worker's process."""
