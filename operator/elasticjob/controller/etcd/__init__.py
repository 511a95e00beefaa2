"""Gives each job an etcd of its own, and replaces that when it is lost."""
