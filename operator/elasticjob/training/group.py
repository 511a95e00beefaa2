"""One round's process group, which another thread can abort at any moment, even as it forms."""

import os
import sys
import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from elasticjob.training import messages
from elasticjob.training.errors import Interrupted
from elasticjob.training.sockets import NewSockets

_CONNECT_TIMEOUT = timedelta(seconds=60)
_FORMING_PATIENCE = 0.2


def backend() -> str:
    """NCCL starts only when a GPU's tensor is first sent."""
    return "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"


class Group:
    def __init__(self, env: dict[str, str]) -> None:
        self.aborted = threading.Event()
        self._host, self._port = env["MASTER_ADDR"], int(env["MASTER_PORT"])
        self._rank, self.size = int(env["RANK"]), int(env["WORLD_SIZE"])
        self._sockets, self._peers = NewSockets(), {self._host}
        self._lock = threading.Lock()
        self._closed = self._abandoned = False
        self._settled = threading.Event()  # it has formed, failed to, or been aborted
        self._excepthook = sys.excepthook

    def store(self, purpose: str) -> dist.Store:
        """A new connection to the round's store."""
        return dist.PrefixStore(purpose, dist.TCPStore(self._host, self._port, timeout=_CONNECT_TIMEOUT))

    def form(self, timeout: timedelta | None, gpu: torch.device | None) -> None:
        """In a thread, because nothing wakes one that waits for a dead peer to connect."""
        # NCCL's watchdog would end the process, and the state with it.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        errors: list[BaseException] = []
        thread = threading.Thread(target=self._form, args=(timeout, gpu, errors), name="elasticjob-form", daemon=True)
        thread.start()
        self._settled.wait()
        if self.aborted.is_set():
            self._sockets.shut_down(self._peers)  # it may have opened more
            thread.join(_FORMING_PATIENCE)
            self._abandoned = True
            raise Interrupted
        thread.join()
        if errors:
            raise errors.pop()

    def abort(self) -> None:
        """Every collective, in progress or to come, then fails. On a GPU it ends with garbage instead."""
        with self._lock:
            if self.aborted.is_set() or self._closed:
                return
            self.aborted.set()
            self._settled.set()
            _abort_nccl()
            self._sockets.shut_down(self._peers)

    def close(self) -> None:
        self.abort()
        with self._lock:
            self._closed = True
        _abort_nccl()  # again, in case the script started a communicator after the abort
        if dist.is_initialized():
            dist.destroy_process_group()
        c10d._world.group_count = 0  # names a group, and a failed attempt has counted too

    def keep(self) -> None:
        """Training has ended, and the group is the script's to use."""
        with self._lock:
            self._closed = True

    def _form(self, timeout: timedelta | None, gpu: torch.device | None, errors: list[BaseException]) -> None:
        sys.setprofile(self._stop_if_abandoned)
        try:
            if gpu:
                torch.cuda.set_device(gpu)
            store = self.store("group")
            store.set_timeout(timeout or dist.default_pg_timeout)
            dist.init_process_group(backend(), store=store, rank=self._rank, world_size=self.size, timeout=timeout)
            sys.excepthook = self._excepthook  # torch wraps it anew each time, with that time's rank
            for addresses in messages.gather(sorted(self._sockets.listening_addresses())[:4]):
                self._peers = self._peers | set(addresses)
            if gpu:
                dist.all_reduce(torch.zeros(1, device=gpu))  # starts NCCL, which can block in the same way
        except BaseException as error:
            if not self.aborted.is_set():
                errors.append(error)
        finally:
            self._settled.set()

    def _stop_if_abandoned(self, *_: Any) -> None:
        """Should the wait end after all, the thread must not go on to install its group as the default."""
        if self._abandoned:
            raise Interrupted


def _abort_nccl() -> None:
    backends: list[Any] = []
    for group in list(c10d._world.pg_map) if torch.cuda.is_initialized() else ():
        with suppress(RuntimeError):
            backends.append(group._get_backend(torch.device("cuda")))
    backends = [found for found in backends if type(found).__name__ == "ProcessGroupNCCL"]
    if not backends:
        return
    # Together, because one communicator's abort may wait for another's kernel.
    backends[0]._group_start()
    for communicator in backends:
        (getattr(communicator, "abort", None) or communicator._shutdown)()  # its name before torch 2.6
    backends[0]._group_end()
