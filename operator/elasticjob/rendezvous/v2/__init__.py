"""PyTorch's own `etcd-v2` rendezvous, as the Torchrun launcher uses it, read and edited without torch."""
