"""The state that training needs in order to go on, in memory and in checkpoints. It runs in the worker's process."""
