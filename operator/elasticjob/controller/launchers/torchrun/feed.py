"""Polls a Torchrun job's etcd to keep its view current.

It does not watch, because every heartbeat rewrites the whole state: a watch would deliver N states of size N each
second. A poll that is answered also proves that etcd is up. Blocking calls run in the feed's own thread, so an etcd
that hangs delays no other job.
"""

import asyncio
import logging
import ssl
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import TypeVar

from elasticjob.controller.etcd.connection import EtcdConnection
from elasticjob.controller.launchers.torchrun import codec
from elasticjob.controller.launchers.torchrun.client import MAX_RESPONSE, EtcdV2Client, value_in
from elasticjob.controller.launchers.torchrun.ledger import Ledger
from elasticjob.controller.launchers.torchrun.schedule import Schedule
from elasticjob.controller.launchers.torchrun.state import State
from elasticjob.controller.planning.decision import Edit
from elasticjob.controller.planning.view import Outage, TorchrunView, UnreachableError, UnreadableError

log = logging.getLogger(__name__)

_QUICK_TO_DECODE = 8 * 1024  # bytes; this much decodes in a few milliseconds, whatever it holds

_T = TypeVar("_T")


class Feed:
    """Keeps the view of a Torchrun job current, and calls `on_change` when the job needs another pass."""

    def __init__(
        self,
        address: tuple[str, int],
        server_name: str,
        tls: ssl.SSLContext,
        run_id: str,
        heartbeat_timeout: int,
        on_change: Callable[[str], None],
    ) -> None:
        self._client = EtcdV2Client(address, server_name, tls, run_id)
        self._etcd = EtcdConnection(address, server_name, tls, MAX_RESPONSE)
        self._on_change = on_change
        self._ledger = Ledger()
        self._schedule = Schedule(self._ledger, heartbeat_timeout)
        self._outage: Outage | None = None
        self._prepared = False
        self._tried = False
        self._in_order = asyncio.Lock()  # the ledger must get reads and edits in the order that etcd did
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._task = asyncio.create_task(self._poll())

    def view(self, pods_by_address: Mapping[str, str]) -> TorchrunView | Outage | None:
        """Returns the latest view or outage, or None until the first read has succeeded or failed."""
        if not self._tried:
            return None
        return self._outage or self._ledger.view(pods_by_address)

    async def apply(self, edit: Edit) -> None:
        """Makes the edit, and reads the state again so that the next decision sees it."""
        async with self._in_order:
            if await self._call(lambda: self._client.edit(edit)):
                self._ledger.record_dismissal(edit.dismiss)
            await self._read()  # so that the next decision sees the edit

    def close(self) -> None:
        self._task.cancel()
        self._thread.submit(self._client.close)
        self._thread.shutdown(wait=False)

    async def _poll(self) -> None:
        async with aclosing(self._etcd):
            while True:
                async with self._in_order:
                    await self._read()
                if self._schedule.should_report(time.monotonic()):
                    self._on_change("etcd did not answer" if self._outage else "the state in etcd was read")
                await asyncio.sleep(self._schedule.pause(time.monotonic()))

    async def _read(self) -> None:
        try:
            if not self._prepared:
                await self._call(self._client.prepare)
                self._prepared = True
            self._ledger.record(await self._fetch(), time.monotonic())
            self._outage = None
        except Exception as error:
            if not isinstance(error, UnreachableError | UnreadableError):
                log.exception("Reading a job's etcd failed, and will be tried again.")
            self._outage = Outage.of(error)
            self._ledger.record_outage()
        self._tried = True

    async def _fetch(self) -> State | None:
        """Reads the state directly, because python-etcd and its thread take three times the CPU time."""
        value = value_in(await self._etcd.fetch("GET", f"/v2/keys{self._client.key}"))
        if value is None:
            return None
        return codec.decode(value) if len(value) < _QUICK_TO_DECODE else await self._call(lambda: codec.decode(value))

    async def _call(self, function: Callable[[], _T]) -> _T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function)
