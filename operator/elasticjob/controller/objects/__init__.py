"""Holds helpers for building and creating the Kubernetes objects that a job owns, which are its children."""
