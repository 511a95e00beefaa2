"""One round's process group."""

import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from elasticjob.training.errors import Interrupted
from elasticjob.training.groups import messages, nccl, threads
from elasticjob.training.groups.sockets import NewSockets

Result = TypeVar("Result")

IS_LOADING = "is-loading/"  # then the rank; a key in the store "group"

_CONNECT_TIMEOUT = timedelta(seconds=60)
_FORMING_TIMEOUT = 0.2
_ABORT_NEWS_TIMEOUT = 0.3


def backend() -> str:
    """The backend to ask torch for. Naming NCCL costs nothing, because it starts only when a GPU's tensor is sent."""
    return "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"


class Group:
    """Forms, aborts and closes torch's default process group for one round.

    Another thread can abort it at any moment, even as it forms, so that no rank waits for a peer that is gone.
    """

    def __init__(self, env: dict[str, str]) -> None:
        self.aborted = threading.Event()  # no new step may begin
        self.severed = False  # and collectives no longer work
        self.uses_nccl = False
        self._connections: set[int] = set()
        self._host, self._port = env["MASTER_ADDR"], int(env["MASTER_PORT"])
        self.rank, self.size = int(env["RANK"]), int(env["WORLD_SIZE"])
        self._sockets, self._peers = NewSockets(), {self._host}
        self._lock = threading.Lock()
        self._closed = False
        self._excepthook = sys.excepthook

    def store(self, purpose: str) -> dist.Store:
        """A new connection to the round's store."""
        return dist.PrefixStore(purpose, dist.TCPStore(self._host, self._port, timeout=_CONNECT_TIMEOUT))

    def form(self, timeout: timedelta | None, gpu: torch.device | None) -> None:
        """Connects to the other ranks. Raises `Interrupted` if the group is aborted first."""
        self.uses_nccl = gpu is not None
        nccl.configure()
        if gpu:
            torch.cuda.set_device(gpu)  # the script may not have, and each step waits for the current one

        def is_stuck(thread: threading.Thread) -> bool:
            if not self.aborted.is_set():
                return False
            self._sockets.shut_down(self._peers)  # it may have opened more since
            thread.join(_FORMING_TIMEOUT)
            return thread.is_alive()

        threads.call(lambda: self._form(timeout, gpu), self.abort, is_stuck)
        if self.aborted.is_set():
            raise Interrupted

    def use(self, function: Callable[[], Result]) -> Result:
        """Calls the function so that an abort brings this thread back, even if gloo fails to."""

        def is_stuck(thread: threading.Thread) -> bool:
            return self.severed and threads.is_stuck_in_a_collective(thread)

        threads.keep_heaps()
        return threads.call(function, self.abort, is_stuck)

    def abort(self) -> None:
        """Makes every collective, in progress or to come, fail. On a GPU it ends with garbage instead."""
        with self._lock:
            if self.severed or self._closed:
                return
            self.aborted.set()
            self.severed = True
            self._sockets.shut_down(self._peers)  # first, so that peers can tell why they get garbage
            nccl.abort()

    def may_have_garbage(self) -> bool:
        """Whether this rank or another has aborted NCCL. Garbage can come out as any exception of the script's."""
        if not self.uses_nccl:
            return False
        return self.aborted.wait(_ABORT_NEWS_TIMEOUT) or not self._connections <= self._sockets.connections(self._peers)

    def close(self) -> None:
        """Aborts and destroys the group, so that the next round can form its own."""
        self.abort()
        self.keep()
        self._sockets.shut_down(self._peers)  # again, for what the script has opened since the abort
        nccl.abort()
        gloo = nccl.backends_for("cpu")
        if dist.is_initialized():
            dist.destroy_process_group()
        c10d._world.group_count = 0  # names a group, and a failed attempt has counted too
        # gloo's destructor waits for its transfers, one of which may be stuck.
        threading.Thread(target=gloo.clear, name="elasticjob-discard", daemon=True).start()

    def keep(self) -> None:
        """Protects the group from any later abort, so that the script can use it after training."""
        with self._lock:
            self._closed = True

    def _form(self, timeout: timedelta | None, gpu: torch.device | None) -> None:
        if gpu:
            torch.cuda.set_device(gpu)
        store = self.store("group")
        store.set(f"{IS_LOADING}{self.rank}", "")  # a rank that is still loading its script must not wait for this one
        store.set_timeout(timeout or dist.default_pg_timeout)
        dist.init_process_group(backend(), store=store, rank=self.rank, world_size=self.size, timeout=timeout)
        sys.excepthook = self._excepthook  # torch wraps it anew each time, with that time's rank
        for addresses in messages.gather(sorted(self._sockets.listening_addresses())[:4]):
            self._peers = self._peers | set(addresses)
        if gpu:
            self._connections = self._sockets.connections(self._peers)
            nccl.start(gpu)
