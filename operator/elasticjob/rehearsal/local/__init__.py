"""The backend whose nodes are processes of this machine. It needs no cluster, no root and no etcd."""
