"""Chooses the one replica that acts, by a Lease.

No two clocks are compared. A leader acts for a while from the moment at which it *asked* for a renewal. A standby
waits for longer from the moment at which it *saw* that renewal. So the leader stops first, however slow the network.
"""

import asyncio
import logging
import secrets
import socket
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from datetime import UTC, datetime

from elasticjob.api.model import Json
from elasticjob.controller.kube import client
from elasticjob.controller.kube.client import ApiError, Kube

log = logging.getLogger(__name__)

_ACTING_SHARE = 0.7  # the rest of the Lease is for requests that are in flight
_RENEWALS_IN_A_LEASE = 5
_POLL_SECONDS = 0.5

Work = Callable[[], Coroutine[None, None, None]]


class NoElection:
    """Replaces the election when no Lease is named, so that this replica always leads."""

    leading = True

    async def run(self, work: Work) -> None:
        await work()


class LeaderElection:
    """Runs this replica's part in the election. Two leaders would create and evict pods against each other."""

    def __init__(self, api: Kube, namespace: str, name: str, seconds: int) -> None:
        self._seconds, self._acting_seconds = seconds, _ACTING_SHARE * seconds
        self._renew_seconds = seconds / _RENEWALS_IN_A_LEASE
        self._api, self._namespace, self._name = api, namespace, name
        self._path = client.path("leases", namespace, name)
        self._identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"  # new after a container's restart
        self._seen: Json | None = None
        self._acting_until = self._taken_until = 0.0
        self._last_error = ""

    @property
    def leading(self) -> bool:
        """Whether this replica may act. It is read from the clock, so it is false at once after a long pause."""
        return time.monotonic() < self._acting_until

    async def run(self, work: Work) -> None:
        """Runs `work` whenever this replica leads. When cancelled, it releases the Lease."""
        try:
            while True:
                while not await self._claim(limit=self._acting_seconds):  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_SECONDS)
                log.info("Leading, as %s.", self._identity)
                async with asyncio.TaskGroup() as tasks:
                    working = tasks.create_task(work())
                    await self._hold()
                    working.cancel()
                log.warning("No longer leading: the Lease was not renewed in time.")
        finally:
            await self._release()

    async def _hold(self) -> None:
        """Renews the Lease, and returns when the term has ended."""
        renewed = True
        while self.leading:
            await asyncio.sleep(self._renew_seconds if renewed else _POLL_SECONDS)
            renewed = self.leading and await self._claim(limit=self._acting_until - time.monotonic())

    async def _claim(self, limit: float) -> bool:
        """Takes or renews the Lease unless another replica holds it, and returns whether this one now leads."""
        asked_at = time.monotonic()
        try:
            async with asyncio.timeout(limit):
                lease = await self._read()
                if time.monotonic() < self._taken_until:
                    self._acting_until = 0.0
                    return False
                await self._write(lease)
        except (ApiError, TimeoutError) as error:
            if (message := str(error) or "no answer") != self._last_error:
                log.warning("Cannot claim the Lease %s/%s: %s", self._namespace, self._name, message)
            self._last_error = message
            return False
        self._acting_until, self._last_error = asked_at + self._acting_seconds, ""
        return self.leading

    async def _read(self) -> Json | None:
        """Reads the Lease, and notes until when another replica holds it. Deleting the Lease does not shorten that."""
        lease = await self._api.get(self._path)
        if lease and (spec := lease.get("spec", {})) != self._seen:
            is_anothers = spec.get("holderIdentity") not in (None, "", self._identity)
            self._taken_until = time.monotonic() + spec.get("leaseDurationSeconds", self._seconds) if is_anothers else 0
            self._seen = spec
        return lease

    async def _write(self, lease: Json | None) -> None:
        """Writes the Lease as ours. Its resourceVersion makes that fail if anyone has written since it was read."""
        now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
        spec = (lease or {}).get("spec", {}) | {"renewTime": now, "leaseDurationSeconds": self._seconds}
        if spec.get("holderIdentity") != self._identity:
            transitions = spec.get("leaseTransitions", -1) + 1
            spec |= {"holderIdentity": self._identity, "acquireTime": now, "leaseTransitions": transitions}
        if lease:
            await self._api.send("PUT", self._path, lease | {"spec": spec})
        else:
            body = {"metadata": {"name": self._name}, "spec": spec}
            await self._api.send("POST", client.path("leases", self._namespace), body)

    async def _release(self) -> None:
        self._acting_until = 0.0
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(self._renew_seconds):
                lease = await self._api.get(self._path)
                if lease and lease["spec"].get("holderIdentity") == self._identity:
                    await self._api.send("PUT", self._path, lease | {"spec": lease["spec"] | {"holderIdentity": ""}})
