"""What the nodes run."""
