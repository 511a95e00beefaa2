"""Measures where the workers' time goes, and collects their stacks when steps stop."""
