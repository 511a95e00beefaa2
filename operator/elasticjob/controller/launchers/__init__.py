"""Has all that differs between the two programs that can start a pod's training processes."""
