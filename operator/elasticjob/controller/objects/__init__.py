"""Has what all the Kubernetes objects that a job owns have in common."""
