"""Lists and watches a kind of object that the operator can do without.

kopf looks for a kind only as it starts, and stops the operator if a watch is forbidden. These kinds may be installed
later or never, and a missing right must harm only the jobs that need it.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import aclosing
from typing import Protocol

from elasticjob.api.model import Json
from elasticjob.controller.kube.backoff import Backoff
from elasticjob.controller.kube.cache import version
from elasticjob.controller.kube.client import ApiError, Kube

_PAGE = "200"


class WatchHandler(Protocol):
    """Receives the listings, the changes and the refusals that `follow` gets."""

    def listed(self, bodies: list[Json], listed_version: int) -> None: ...

    def changed(self, body: Json, is_deleted: bool) -> None: ...

    def refused(self, error: ApiError) -> None: ...


async def follow(
    api: Kube, where: str, query: Mapping[str, str], trim: Callable[[Json], Json], receiver: WatchHandler, retry: float
) -> None:
    """Lists and watches the objects until it is cancelled. After a refusal, it tries again every `retry` seconds."""
    backoff = Backoff()
    while True:
        try:
            await _list_and_watch(api, where, query, trim, receiver, backoff)
        except ApiError as error:
            is_refused = not error.transient and error.status != 410
            if is_refused:
                receiver.refused(error)
            await asyncio.sleep(retry if is_refused else backoff.after(error))


async def _list_and_watch(
    api: Kube,
    where: str,
    query: Mapping[str, str],
    trim: Callable[[Json], Json],
    receiver: WatchHandler,
    backoff: Backoff,
) -> None:
    listings = [await _list(api, where, query, trim)]

    def hand_over() -> None:  # only now: the operator may have the right to list, and not to watch
        if listings:
            receiver.listed(*listings.pop())

    async with aclosing(api.watch(where, query, listings[0][1], hand_over)) as events:
        async for event in events:
            backoff.reset()
            if event["type"] != "BOOKMARK":
                receiver.changed(trim(event["object"]), event["type"] == "DELETED")


async def _list(
    api: Kube, where: str, query: Mapping[str, str], trim: Callable[[Json], Json]
) -> tuple[list[Json], int]:
    bodies: list[Json] = []
    token = ""
    while True:
        page = await api.send("GET", where, query={**query, "limit": _PAGE, "continue": token})
        bodies += map(trim, page["items"])
        if not (token := page["metadata"].get("continue", "")):
            return bodies, version(page)
