"""All that the operator's process knows of Kueue's API. The rules for it are in `rules/cluster`."""
