"""Builders of the objects that a job owns. They run in the operator's process, return plain JSON and call nothing."""
