"""PyTorch's own `etcd-v2` rendezvous, as the Torchrun launcher uses it. The operator reads and edits it without torch."""
