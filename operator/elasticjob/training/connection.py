"""A TCP connection that carries messages and tensors between two processes, outside any process group."""

import ctypes
import hmac
import mmap
import pickle
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

_POLL_MICROSECONDS = 100_000
_LENGTH = struct.Struct("!Q")


def listen(host: str) -> socket.socket:
    """On a free port of that address."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)


class Connection:
    """It raises `OSError` once the other end has been silent for `patience` seconds.

    `check` is called while it waits, and may raise. The socket blocks, so that a tensor passes without Python's lock.
    """

    def __init__(self, end: socket.socket, patience: float, check: Callable[[], None] = lambda: None) -> None:
        self._end, self.patience, self._check = end, patience, check
        end.settimeout(None)
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            end.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, _POLL_MICROSECONDS))

    def shut_down(self) -> None:
        """Ends it for both sides. Another thread may be using it, and should then close it."""
        with suppress(OSError):
            self._end.shutdown(socket.SHUT_RDWR)  # which a close would not do, if a DataLoader's process has it too

    def close(self) -> None:
        self.shut_down()
        self._end.close()

    def send_secret(self, secret: str) -> None:
        self.send_bytes(secret.encode())

    def knows_secret(self, secret: str) -> bool:
        """Whether the other end begins with it. Nothing may be unpickled before this."""
        return hmac.compare_digest(self._receive_bytes(len(secret)), secret.encode())

    def send(self, message: Any) -> None:
        data = pickle.dumps(message)
        self.send_bytes(_LENGTH.pack(len(data)) + data)

    def receive(self) -> Any:
        (length,) = _LENGTH.unpack(self._receive_bytes(_LENGTH.size))
        return pickle.loads(self._receive_bytes(length))

    def send_bytes(self, data: bytes | mmap.mmap) -> None:
        self._move(self._end.send, memoryview(data))

    def fill(self, buffer: bytearray | mmap.mmap) -> None:
        self._move(self._receive_into, memoryview(buffer))

    def send_tensor(self, tensor: Tensor) -> None:
        dense = tensor.cpu().contiguous()
        self._move(self._end.send, _memory_of(dense))

    def receive_tensor(self, target: Tensor, dtype: torch.dtype) -> None:
        is_direct = target.is_cpu and target.is_contiguous() and target.dtype == dtype
        dense = target if is_direct else torch.empty(target.shape, dtype=dtype, device="cpu")
        self._move(self._receive_into, _memory_of(dense))
        if not is_direct:
            target.copy_(dense)

    def _receive_bytes(self, size: int) -> bytearray:
        self.fill(data := bytearray(size))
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
                if time.monotonic() - moved_at > self.patience:
                    raise TimeoutError("the peer does not answer") from None


def _memory_of(dense: Tensor) -> memoryview:
    """Without NumPy, a tensor has no buffer. The caller must keep it alive."""
    return memoryview((ctypes.c_ubyte * dense.nbytes).from_address(dense.data_ptr())).cast("B")
