"""Runs a job through this project's agent. The operator and the agents share versioned JSON records in etcd v3."""
