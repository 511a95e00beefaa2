"""Gives each job its own etcd server, and replaces it when it is lost."""
