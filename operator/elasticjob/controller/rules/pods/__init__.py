"""The operator's rules for which pods a job has: its workers, its etcd, and who has to leave."""
