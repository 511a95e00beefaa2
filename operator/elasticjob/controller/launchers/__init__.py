"""Holds all that differs between the Managed and Torchrun launchers, which start a pod's training processes."""
