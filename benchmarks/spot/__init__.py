"""A replay of spot machines: one trace of arrivals and losses, played against each set-up on local processes."""
