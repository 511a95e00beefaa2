"""Elastic PyTorch training on Kubernetes."""
