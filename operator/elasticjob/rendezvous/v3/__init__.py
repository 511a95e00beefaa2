"""The Managed launcher's rendezvous: versioned JSON in etcd v3.

`protocol`, `wire` and `session` run inside users' images, on the standard library alone.
"""
