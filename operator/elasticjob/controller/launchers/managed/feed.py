"""Follows one Managed job's etcd, and writes its rounds."""

import asyncio
import logging
import random
import ssl
import time
from collections.abc import Callable, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import TypeVar

from aiolimiter import AsyncLimiter

from elasticjob.api.terms import Reason
from elasticjob.controller.etcd.connection import EtcdConnection
from elasticjob.controller.launchers.managed.ledger import Ledger
from elasticjob.controller.planning.view import ManagedView, Outage, UnreachableError, UnreadableError
from elasticjob.protocol import etcd_gateway, records
from elasticjob.protocol.records import Round

log = logging.getLogger(__name__)

_BYTES_PER_SECOND = 2**20  # a job that writes faster delays its own updates, and no other job's
_LEAST_COST = 2048  # in bytes: a message takes time however small it is
_RETRY_SECONDS = 0.3
_LEASES_CHECKED = 8
_STEP_NEWS_SECONDS = 5

_T = TypeVar("_T")


class Feed:
    """Watches etcd to keep the view current, and calls `on_change` when the job needs another pass."""

    def __init__(
        self,
        address: tuple[str, int],
        server_name: str,
        tls: ssl.SSLContext,
        heartbeat_timeout: int,
        on_change: Callable[[str], None],
    ) -> None:
        self._etcd = EtcdConnection(address, server_name, tls, etcd_gateway.MAX_MESSAGE)
        self._timeout, self._on_change = heartbeat_timeout, on_change
        self._ledger = Ledger(heartbeat_timeout)
        self._read_limit = AsyncLimiter(etcd_gateway.MAX_MESSAGE, etcd_gateway.MAX_MESSAGE / _BYTES_PER_SECOND)
        self._viewed_revision = 0
        self._steps_due_at = 0.0
        self._outage: Outage | None = None
        self._following, self._read_until = False, time.monotonic()
        self._task = asyncio.create_task(self._run())

    def view(self, pods_by_address: Mapping[str, str]) -> ManagedView | Outage | None:
        """Returns the latest view or outage, or None before the first read. Agents report their own pod names."""
        self._viewed_revision = self._ledger.round_revision
        if self._following:
            return self._ledger.view(time.monotonic())
        return self._outage and replace(self._outage, age=time.monotonic() - self._read_until)

    async def apply(self, order: Round) -> None:
        """Writes an order, unless another was written after the view that this one is based on."""
        writes = [etcd_gateway.put(records.ROUND, records.encode(order))]
        if order.stop is None:
            writes.append(etcd_gateway.delete(records.OUTCOMES))
        unchanged = etcd_gateway.unchanged_since(records.ROUND, self._viewed_revision)
        await self._call("kv/txn", {"compare": [unchanged], "success": writes})

    async def announce(self, order: Round | None) -> None:
        """Writes the order to prepare the next round, or withdraws it."""
        key = records.NEXT_ROUND
        write = etcd_gateway.put(key, records.encode(order)) if order else etcd_gateway.delete(key)
        await self._call("kv/txn", {"success": [write]})

    def close(self) -> None:
        self._task.cancel()

    async def _run(self) -> None:
        async with aclosing(self._etcd):
            while True:
                try:
                    await self._follow()
                except* (UnreachableError, UnreadableError) as errors:
                    self._outage = Outage.of(errors.exceptions[0])
                except* Exception as errors:
                    self._outage = Outage.of(errors.exceptions[0])
                    log.exception("Following a job's etcd failed, and starts again.")
                if self._following:
                    self._following, self._read_until = False, time.monotonic()
                self._on_change("the watch on etcd ended")
                await asyncio.sleep(_RETRY_SECONDS if self._outage and self._outage.reason == Reason.UNREACHABLE else 3)

    async def _follow(self) -> None:
        """Lists the records, then watches them until anything goes wrong."""
        await self._check_health()
        listing = await self._call("kv/range", etcd_gateway.select(records.PREFIX))
        self._ledger.reset(etcd_gateway.listed(listing), time.monotonic())
        self._following = True
        self._on_change("etcd was listed")
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch(listing))
            tasks.create_task(self._ping())

    async def _watch(self, listing: etcd_gateway.Message) -> None:
        async with self._etcd.stream("POST", "/v3/watch", etcd_gateway.watch_after(records.PREFIX, listing)) as lines:
            async for line in lines:
                entries = etcd_gateway.changed(etcd_gateway.parse(line))
                if gone := {e.key for e in entries if e.value is None and e.key.startswith(records.MEMBERS)}:
                    await self._check_other_leases(but=gone)
                self._take(entries)
                await self._throttle(len(line) + _LEASES_CHECKED * _LEAST_COST * bool(gone))
        raise UnreachableError("no answer (the watch ended)")

    def _take(self, entries: list[etcd_gateway.Entry]) -> None:
        """Applies watch events. Routine step and timing reports are frequent, so they share one delayed `on_change`."""
        before, paused_for = self._ledger.progress, time.monotonic() - self._ledger.stepped_at
        self._ledger.apply(entries, time.monotonic())
        after, loop = self._ledger.progress, asyncio.get_running_loop()
        only_the_step = before and after and replace(before, steps=after.steps) == after
        is_steady = before and before.steps != before.resumed_from and paused_for < 2 * _STEP_NEWS_SECONDS
        routine = (records.ACTIVITY, records.PROGRESS) if only_the_step and is_steady else records.ACTIVITY
        if not entries or not all(entry.key.startswith(routine) for entry in entries):
            self._on_change(_summary(entries))
        elif loop.time() >= self._steps_due_at:
            self._steps_due_at = loop.call_later(_STEP_NEWS_SECONDS, self._on_change, "the job has stepped").when()

    async def _ping(self) -> None:
        """Polls etcd's health, because a watch on a frozen etcd is as quiet as one on a healthy job."""
        while True:
            await asyncio.sleep(1 if self._ledger.silences_are_growing else min(max(1, self._timeout / 3), 3))
            await self._check_health()
            self._ledger.answered(time.monotonic())
            if self._ledger.silences_are_growing:
                await asyncio.gather(self._check_other_leases(but=set()), self._check_suspected_leases())
                self._on_change("etcd answered a ping")

    async def _check_health(self) -> None:
        if "NOSPACE" in str((await self._call("maintenance/status", {})).get("errors")):
            raise UnreadableError("etcd is full")

    async def _throttle(self, size: int) -> None:
        """Waits until the job's read rate limit allows that many bytes, whether from a listing or from the watch."""
        await self._read_limit.acquire(min(max(size, _LEAST_COST), etcd_gateway.MAX_MESSAGE))

    async def _check_other_leases(self, but: set[str]) -> None:
        """Asks how much time some other leases have left, after one has expired.

        If one was renewed recently, the fault is the silent member's. Otherwise it may be etcd's or the network's.
        """
        leases = self._ledger.live_leases(but)
        silences = await asyncio.gather(*map(self._least_silence, _some_of(leases)))
        self._ledger.peers_silent_for = min(silences, default=0)

    async def _check_suspected_leases(self) -> None:
        """Checks whether the members that their peers can't reach still send heartbeats."""

        async def check(pod: str, lease: int) -> None:
            asked_at = time.monotonic()
            self._ledger.heard(pod, asked_at - await self._least_silence(lease) - 1)

        await asyncio.gather(*(check(*item) for item in _some_of(list(self._ledger.suspected_leases().items()))))

    async def _least_silence(self, lease: int) -> int:
        """Returns the seconds since the lease was renewed. The true time may be a second more, because etcd rounds."""
        answer = await self._call("lease/timetolive", {"ID": str(lease)})
        return max(0, self._timeout - int(answer.get("TTL", 0)) - 1)

    async def _call(self, path: str, body: etcd_gateway.Message) -> etcd_gateway.Message:
        data = await self._etcd.fetch("POST", f"/v3/{path}", body)
        if len(data) > _LEAST_COST:  # a listing; pings and orders never wait
            await self._throttle(len(data))
        try:
            return etcd_gateway.parse(data)
        except etcd_gateway.EtcdError as error:
            raise UnreachableError.from_cause(error) from error


def _summary(entries: list[etcd_gateway.Entry]) -> str:
    """Describes the first change, for the log. The job chooses its keys, so they are quoted and truncated."""
    if not entries:
        return "the watch on etcd began"
    return f"{entries[0].key!r:.100} {'is gone' if entries[0].value is None else 'changed'} in etcd"


def _some_of(items: list[_T]) -> list[_T]:
    return random.sample(items, min(len(items), _LEASES_CHECKED))
