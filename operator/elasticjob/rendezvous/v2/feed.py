"""Keeps one job's view fresh.

It polls: every heartbeat rewrites the whole state, so a watch would deliver N states of size N each
second, and a poll that answers also proves that etcd is up. Each feed has a thread of its own, so an etcd
that hangs delays no other job.
"""

import asyncio
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from elasticjob.rendezvous.v2.client import Client
from elasticjob.rendezvous.v2.ledger import Ledger
from elasticjob.rendezvous.v2.state import Edit
from elasticjob.rendezvous.view import (
    UNREACHABLE,
    UNREADABLE,
    Outage,
    UnreachableError,
    UnreadableError,
    View,
)

POLL_SECONDS = 0.4

_T = TypeVar("_T")


class Feed:
    def __init__(self, client: Client, heartbeat_timeout: int, on_change: Callable[[], None]) -> None:
        self._client = client
        self._patience = heartbeat_timeout / 2
        self._on_change = on_change
        self._ledger = Ledger()
        self._outage: Outage | None = None
        self._prepared = False
        self._tried = False
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._task = asyncio.create_task(self._poll())

    def view(self, pods_by_address: Mapping[str, str]) -> View | Outage | None:
        """None until the first reading has succeeded or failed."""
        if not self._tried:
            return None
        return self._outage or self._ledger.view(pods_by_address)

    async def apply(self, edit: Edit) -> None:
        if await self._call(lambda: self._client.edit(edit)):
            self._ledger.record_dismissal(edit.dismiss)
        await self._read()  # so that the next decision sees the edit

    def close(self) -> None:
        self._task.cancel()
        self._thread.submit(self._client.close)
        self._thread.shutdown(wait=False)

    async def _poll(self) -> None:
        """Mere heartbeats are announced only now and then, because each announcement costs a pass over the job."""
        announced_at = -float("inf")
        while True:
            await self._read()
            is_due = time.monotonic() - announced_at >= self._patience
            if is_due or self._outage or not self._ledger.is_calm(announced_at, self._patience):
                announced_at = time.monotonic()
                self._on_change()
            await asyncio.sleep(POLL_SECONDS)

    async def _read(self) -> None:
        try:
            if not self._prepared:
                await self._call(self._client.prepare)
                self._prepared = True
            self._ledger.record(await self._call(self._client.read), time.monotonic())
            self._outage = None
        except (UnreachableError, UnreadableError) as error:
            self._outage = Outage(UNREACHABLE if isinstance(error, UnreachableError) else UNREADABLE, str(error))
            self._ledger.record_outage()
        self._tried = True

    async def _call(self, function: Callable[[], _T]) -> _T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function)
