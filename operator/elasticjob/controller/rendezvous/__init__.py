"""How the operator's process reads and writes a job's etcd, and the view of it that the rules get."""
