"""The state that a job's workers share in etcd, and the one view of it that the controller gets."""
