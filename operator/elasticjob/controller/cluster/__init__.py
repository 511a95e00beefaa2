"""What all jobs' loops share in the operator's process: what is known about the cluster, and how children are made."""
