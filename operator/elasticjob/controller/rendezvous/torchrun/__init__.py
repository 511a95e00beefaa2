"""PyTorch's own `etcd-v2` rendezvous, as the Torchrun launcher uses it.

The operator's process reads and edits it without importing torch.
"""
