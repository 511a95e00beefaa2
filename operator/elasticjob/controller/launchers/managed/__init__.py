"""Runs a job through our own agent. The operator and the agents share versioned JSON in etcd v3."""
