"""Starts the `TCPStore` on which a round's ranks find each other."""

import socket
from datetime import timedelta
from functools import partial
from ipaddress import ip_address

import torch
from torch.distributed import TCPStore

STORE_TIMEOUT = timedelta(seconds=300)  # as under torchrun


def start_store(host: str) -> TCPStore:
    """Starts a store on a free port. It listens on all addresses, as torchrun's does, unless `host` is on loopback.

    A job on loopback is a rehearsal, which must not be reachable from other machines.
    """
    start = partial(TCPStore, "localhost", is_master=True, timeout=STORE_TIMEOUT, wait_for_workers=False)
    if not ip_address(host).is_loopback:
        return start(0)
    listener = socket.create_server((host, 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    # Before torch 2.8, only the older server can take over a socket.
    return start(port, master_listen_fd=listener.detach(), use_libuv=torch.__version__ >= "2.8")
