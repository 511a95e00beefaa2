"""Builders of the objects that a job owns. They return plain JSON and call nothing."""
