"""One round's process group."""

import json
import logging
import os
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from elasticjob.training.compat import meshes, process_groups
from elasticjob.training.errors import Interrupted
from elasticjob.training.groups import handshake, messages, nccl, stores, threads
from elasticjob.training.groups.scope import Phase, Scope

log = logging.getLogger(__name__)

Result = TypeVar("Result")

IS_LOADING = "is-loading/"  # followed by the rank; a key in the store "group"

_CONNECT_TIMEOUT = timedelta(seconds=60)
_FORMING_TIMEOUT = 0.2
_ABORT_NEWS_TIMEOUT = 0.3
_POLL_SECONDS_A_RANK = 0.005
_WATCH_SECONDS = 0.5


def backend() -> str:
    """Returns the backend string for torch. Naming NCCL is free, since it starts only when a CUDA tensor is sent."""
    return "cpu:gloo,cuda:nccl" if nccl.is_available() else "gloo"


def destroy_all() -> list[Any]:
    """Destroys torch's process groups, and returns their gloo backends, which end when they are dropped.

    Freed with its group, a backend would wait for its threads with the GIL held, which deadlocks on torch 2.4.
    """
    gloo = process_groups.backends_for("cpu")
    if dist.is_initialized():
        dist.destroy_process_group()
    return gloo


class Group:
    """Prepares, forms, aborts and closes torch's default process group for one round.

    Another thread can abort it at any moment, even as it forms, so that no rank waits for a peer that is gone.
    """

    def __init__(self, env: dict[str, str], preparation: int = 0) -> None:
        self.scope = Scope()
        self.gpu: torch.device | None = None  # if it trains over NCCL
        self.nccl_error: str | None = None  # why it has aborted itself
        self._aborted_backends: list[Any] = []
        self._is_abort_pending = False
        self._connections: set[int] = set()
        self._env, self._preparation = env, preparation  # a store may have seen earlier preparations
        self.rank, self.size = int(env["RANK"]), int(env["WORLD_SIZE"])
        self._sockets, self._peers = self.scope.sockets, {env["MASTER_ADDR"]}
        self._lock = threading.Lock()  # held through an abort
        self._excepthook = sys.excepthook
        self._prepared: tuple[dist.Store, dist.ProcessGroupGloo] | None = None

    def store(self, purpose: str) -> dist.Store:
        """Opens a new connection to the round's store."""
        return stores.connect(self._env, purpose, _CONNECT_TIMEOUT, self._preparation)

    def prepare(self, timeout: timedelta | None) -> None:
        """Connects gloo to the other ranks while another group is still the default.

        Raises `Interrupted` once the round is stopping. gloo can't be interrupted, so this first waits for all ranks to
        arrive.
        """
        store, timeout = self.store("group"), timeout or dist.default_pg_timeout
        if store.add("arrived", 1) == self.size:
            store.set("all", "yes")
        while not store.check(["all"]):
            if self.scope.wait(Phase.STOPPING, timeout=min(_POLL_SECONDS_A_RANK * self.size, 1)):
                raise Interrupted
        gloo = dist.ProcessGroupGloo(dist.PrefixStore("ahead", store), self.rank, self.size, timeout=timeout)
        self._prepared = store, gloo
        store.set(f"addresses/{self.rank}", json.dumps(self.own_addresses()))
        self._peers = self._peers.union(*map(json.loads, store.multi_get([f"addresses/{r}" for r in range(self.size)])))
        handshake.authenticate(stores.scope(self._env, self._preparation), gloo)

    def own_addresses(self) -> list[str]:
        """Returns the addresses on which gloo listens."""
        return sorted(self._sockets.listening_addresses())[:4]

    def spare_sockets_of(self, later: "Group") -> None:
        """Keeps this group's abort from shutting down the sockets that `later` has opened so far."""
        self._sockets.leave_to(later._sockets)

    def form(self, timeout: timedelta | None, gpu: torch.device | None) -> None:
        """Connects to the other ranks. Raises `Interrupted` if the group is aborted first."""
        self.gpu = gpu
        nccl.configure()
        meshes.tell_apart()
        if gpu:
            torch.cuda.set_device(gpu)  # the script may not have, and each step waits for the current one

        def is_stuck(_: threading.Thread, ended: threading.Event) -> bool:
            if not self.scope.is_stopping:
                return False
            self._sockets.shut_down(self._peers)  # it may have opened more since
            return not ended.wait(_FORMING_TIMEOUT)

        threads.call(lambda: self._form(timeout, gpu), self.abort, is_stuck)
        if self.scope.is_stopping:
            raise Interrupted
        if gpu:
            self.scope.start("nccl", self._watch_nccl)

    def use(self, function: Callable[[], Result]) -> Result:
        """Calls the function in another thread, so that an abort returns control even if gloo hangs."""

        def is_stuck(thread: threading.Thread, _: threading.Event) -> bool:
            return self.scope.is_aborted and threads.is_stuck_in_a_collective(thread, on_gpu=bool(self.gpu))

        threads.keep_heaps()
        return threads.call(function, self.abort, is_stuck)

    def abort(self) -> None:
        """Makes every current and future collective fail. An NCCL collective instead returns garbage."""
        with self._lock:
            self.scope.enter(Phase.STOPPING)
            if self.scope.enter(Phase.ABORTED):
                self._sockets.shut_down(self._peers)  # first, so that peers can tell why they get garbage
                self._abort_nccl()

    def interrupt_if_aborted(self) -> None:
        """Raises `Interrupted` if the group was aborted. A wait that is not a collective would not fail by itself."""
        if self.scope.is_aborted:
            raise Interrupted

    def may_have_garbage(self) -> bool:
        """Whether this rank or another has aborted NCCL. The garbage that leaves can cause any exception."""
        if not self.gpu:
            return False
        is_stopping = self.scope.wait(Phase.STOPPING, timeout=_ABORT_NEWS_TIMEOUT)
        return is_stopping or not self._connections <= self._sockets.connections(self._peers)

    def close(self) -> None:
        """Aborts and destroys the group, so that the next round can form its own."""
        self.abort()
        self._sockets.shut_down(self._peers)  # again, for what the script has opened since the abort
        self._abort_nccl()
        if self._is_abort_pending:
            nccl.wait()  # for the kernels, which may still write to the script's tensors
            process_groups.skip_shutdown()
        backends, self._aborted_backends = destroy_all() + self._aborted_backends, []
        meshes.forget()
        process_groups.reset_names()
        # gloo's destructor waits for its transfers, one of which may be stuck.
        threading.Thread(target=backends.clear, name="elasticjob-discard", daemon=True).start()
        self.scope.close()

    def finish(self) -> None:
        """Protects the group from any later abort, so that the script can use it after training."""
        with self._lock:
            self.scope.enter(Phase.FINISHED)

    def _form(self, timeout: timedelta | None, gpu: torch.device | None) -> None:
        if self._prepared:
            (store, gloo), self._prepared = self._prepared, None
            with process_groups.adopting(gloo):
                self._become_default(store, timeout)
        else:
            store = self.store("group")
            store.set(f"{IS_LOADING}{self.rank}", "")  # a rank that is still loading must not wait for this one
            self._become_default(store, timeout)
            self._peers = self._peers.union(*messages.gather(self.own_addresses()))
            handshake.authenticate(stores.scope(self._env, self._preparation))
        if gpu:
            self._connections = self._sockets.connections(self._peers)
            nccl.start(gpu)

    def _watch_nccl(self) -> None:
        """Aborts the group at an error or a timeout of NCCL's. The GPU would wait for ever, and heartbeats go on."""
        while not self.scope.wait(Phase.STOPPING, Phase.FINISHED, timeout=_WATCH_SECONDS):
            if (error := nccl.error()) and not self.scope.is_stopping:
                self.nccl_error = f"DistBackendError: NCCL has failed with {error}. The pod's log has the details."
                log.warning("Ending the round, because NCCL has failed with %s.", error)
                self.abort()

    def _abort_nccl(self) -> None:
        new = [backend for backend in nccl.backends() if backend not in self._aborted_backends]
        if new:
            self._aborted_backends += new
            gpu = self.gpu or torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            self._is_abort_pending |= not nccl.abort(new, gpu)

    def _become_default(self, store: dist.Store, timeout: timedelta | None) -> None:
        store.set_timeout(timeout or dist.default_pg_timeout)
        dist.init_process_group(backend(), store=store, rank=self.rank, world_size=self.size, timeout=timeout)
        stores.keep(store)
        sys.excepthook = self._excepthook  # torch wraps it anew each time, with that time's rank
