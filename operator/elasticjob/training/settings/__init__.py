"""The settings that define a run, which each checkpoint records, and the edits that may have changed them."""
