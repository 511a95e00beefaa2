"""Makes gloo listen where its peers can reach it."""

import fcntl
import ipaddress
import os
import socket
import struct
from contextlib import suppress
from pathlib import Path

_GET_ADDRESS = 0x8915  # SIOCGIFADDR


def choose_gloos_interface(pod_address: str) -> None:
    """Sets GLOO_SOCKET_IFNAME to the pod's interface, if it is unset and gloo would otherwise pick loopback.

    gloo listens on whatever the host name resolves to. Under `hostNetwork` that is often a loopback address.
    """
    if "GLOO_SOCKET_IFNAME" not in os.environ and _resolves_to_loopback() and (name := interface_with(pod_address)):
        os.environ["GLOO_SOCKET_IFNAME"] = name


def interface_with(address: str) -> str | None:
    wanted = ipaddress.ip_address(address)
    if wanted.version == 6:
        rows = (line.split() for line in Path("/proc/net/if_inet6").read_text().splitlines())
        return next((row[-1] for row in rows if row[0] == wanted.packed.hex()), None)
    with socket.socket() as any_socket:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # it has no address
                if fcntl.ioctl(any_socket, _GET_ADDRESS, struct.pack("256s", name.encode()))[20:24] == wanted.packed:
                    return name
    return None


def _resolves_to_loopback() -> bool:
    try:
        return ipaddress.ip_address(socket.getaddrinfo(socket.gethostname(), None)[0][4][0]).is_loopback
    except OSError:
        return True  # gloo falls back to it
