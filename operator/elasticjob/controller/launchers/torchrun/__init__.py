"""Runs a job through stock torchrun. The operator reads and edits its `etcd-v2` state without importing torch."""
