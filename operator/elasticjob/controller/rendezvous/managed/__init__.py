"""The operator's side of the Managed launcher's rendezvous, which is versioned JSON in etcd v3."""
