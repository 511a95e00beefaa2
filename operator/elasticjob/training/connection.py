"""A TCP connection that carries messages and tensors between two processes, outside any process group."""

import ctypes
import itertools
import json
import pickle
import secrets
import socket
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from elasticjob.protocol import authentication
from elasticjob.protocol.authentication import TAG_BYTES
from elasticjob.training.model_state import unpickling

_POLL_MICROSECONDS = 100_000
_LENGTH = struct.Struct("!Q")
_NONCE_BYTES = 16
_PINNED_BYTES = 16 << 20


def listen(host: str) -> socket.socket:
    """Returns a socket that listens on a free port of `host`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)


class Connection:
    """A connection whose ends must first prove to each other that they have the job's key.

    It raises `OSError` once the other end has been silent for `patience` seconds. `check` is called while it waits, and
    may raise. The socket is blocking, so that a tensor is transferred without holding the GIL.
    """

    def __init__(self, end: socket.socket, patience: float, check: Callable[[], None] = lambda: None) -> None:
        self._end, self._patience, self._check = end, patience, check
        self._sending: Iterator[bytes]  # a key for each message, once the ends are authenticated
        self._receiving: Iterator[bytes]
        end.settimeout(None)
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            end.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, _POLL_MICROSECONDS))

    def close(self) -> None:
        with suppress(OSError):
            self._end.shutdown(socket.SHUT_RDWR)  # close() is not enough if a DataLoader worker has inherited it
        self._end.close()

    def authenticate_server(self, address: Sequence[Any]) -> None:
        """Does the client's part of the handshake. It raises `PermissionError` if another server has answered.

        Both ends give the address as the server has published it. So a stranger that has inherited a lost peer's
        port can't pass the handshake on to another of the job's servers.
        """
        self._send_bytes(own := secrets.token_bytes(_NONCE_BYTES))
        self._make_keys(address, own + self._receive_bytes(_NONCE_BYTES), b"client", b"server")
        self._receive_proof()
        self._send_proof()

    def authenticate_client(self, address: Sequence[Any]) -> None:
        """Does the server's part of the handshake. It raises `PermissionError` if the client lacks the job's key."""
        theirs = bytes(self._receive_bytes(_NONCE_BYTES))
        self._send_bytes(own := secrets.token_bytes(_NONCE_BYTES))
        self._make_keys(address, theirs + own, b"server", b"client")
        self._send_proof()
        self._receive_proof()

    def send(self, message: Any) -> None:
        data = pickle.dumps(message)
        self._send_bytes(_LENGTH.pack(len(data)) + authentication.tag(next(self._sending), data) + data)

    def receive(self) -> Any:
        """Returns the next message. Its tag is checked first, so not even a relay can get its own data unpickled."""
        key, header = next(self._receiving), self._receive_bytes(_LENGTH.size + TAG_BYTES)
        data = self._receive_bytes(_LENGTH.unpack_from(header)[0])
        _require_authentic(header[_LENGTH.size :], key, data)
        return unpickling.loads(data)

    def send_tensor(self, tensor: Tensor) -> None:
        """Sends a tensor's bytes. The GPU must have finished writing it."""
        for dense in _through_pinned_memory(tensor) if tensor.is_cuda else [tensor.contiguous()]:
            self._move(self._end.send, _memory_of(dense))

    def receive_tensor(self, target: Tensor, dtype: torch.dtype) -> None:
        is_direct = target.is_cpu and target.is_contiguous() and target.dtype == dtype
        dense = target if is_direct else torch.empty(target.shape, dtype=dtype, device="cpu")
        self._move(self._receive_into, _memory_of(dense))
        if not is_direct:
            target.copy_(dense)

    def _make_keys(self, address: Sequence[Any], nonces: bytes, own_role: bytes, other_role: bytes) -> None:
        session = authentication.tag(authentication.job_key("connections"), json.dumps(address).encode(), nonces)

        def keys(role: bytes) -> Iterator[bytes]:
            return (authentication.tag(session, role, b"%d" % number) for number in itertools.count())

        self._sending, self._receiving = keys(own_role), keys(other_role)

    def _send_proof(self) -> None:
        self._send_bytes(authentication.tag(next(self._sending)))

    def _receive_proof(self) -> None:
        _require_authentic(self._receive_bytes(TAG_BYTES), next(self._receiving))

    def _send_bytes(self, data: bytes) -> None:
        self._move(self._end.send, memoryview(data))

    def _receive_bytes(self, size: int) -> bytearray:
        self._move(self._receive_into, memoryview(data := bytearray(size)))
        return data

    def _receive_into(self, rest: memoryview) -> int:
        if not (count := self._end.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise ConnectionError("the peer has closed the connection")
        return count

    def _move(self, transfer: Callable[[memoryview], int], rest: memoryview) -> None:
        moved_at = time.monotonic()
        while rest:
            try:
                rest, moved_at = rest[transfer(rest) :], time.monotonic()
            except BlockingIOError:
                self._check()
                if time.monotonic() - moved_at > self._patience:
                    raise TimeoutError("the peer does not answer") from None


def _require_authentic(given: bytearray, key: bytes, *parts: bytearray) -> None:
    if not authentication.is_authentic(given, key, *parts):
        raise PermissionError("the other end is not the expected process of this job")


def _through_pinned_memory(tensor: Tensor) -> Iterator[Tensor]:
    """Yields a GPU tensor's bytes on the host, a part at a time. A side stream keeps that from delaying training."""
    torch.cuda.set_device(tensor.device)  # a new thread would otherwise open a context on GPU 0
    pinned = torch.empty(min(tensor.nbytes, _PINNED_BYTES), dtype=torch.uint8, device="cpu", pin_memory=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        data = tensor.contiguous().view(-1).view(torch.uint8) if tensor.numel() else pinned
        for part in data.split(_PINNED_BYTES):
            yield pinned[: len(part)].copy_(part)  # which waits only for this stream


def _memory_of(dense: Tensor) -> memoryview:
    """Returns a view of the tensor's bytes, without needing NumPy. The caller must keep the tensor alive."""
    return memoryview((ctypes.c_ubyte * dense.nbytes).from_address(dense.data_ptr())).cast("B")
