"""Connects kopf's watches to the registry of jobs. It is the only module that uses kopf.

There are only event handlers here. kopf's other handlers, timers and daemons would put finalizers and annotations on
jobs and pods, and a job must be deletable while the operator is down.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from typing import Any, cast

import aiohttp
import kopf
from kopf._cogs.clients import api as kopf_api

from elasticjob.api.job import GROUP, PLURAL, ROLE_LABEL, VERSION
from elasticjob.controller.children.job_cache import watched_children
from elasticjob.controller.kube.client import Kube, api_version
from elasticjob.controller.loop.registry import JobRegistry
from elasticjob.controller.settings import Settings

_LOGIN_LIFETIME = timedelta(minutes=10)  # well within that of a service account's token
_read_lines = kopf_api.iter_jsonlines


class _NoDiffs(kopf.AnnotationsDiffBaseStorage):
    """Stops kopf from copying each object at each event to compute diffs, which only unused kinds of handler need."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}


async def read_lines(*arguments: Any, **keywords: Any) -> AsyncIterator[bytes]:
    """Reads a watch as kopf does, but ends with an error after which kopf reconnects if its connection is closed.

    A new login closes all connections. A watch that has only just opened then gets an error that would stop kopf.
    """
    try:
        async for line in _read_lines(*arguments, **keywords):
            yield line
    except RuntimeError as error:
        if str(error) != "Connection closed.":
            raise
        raise aiohttp.ClientConnectionError(str(error)) from error


async def watch(
    api: Kube, jobs: JobRegistry, settings: Settings, namespaces: Sequence[str], leadership: asyncio.Task[None]
) -> None:
    """Watches jobs and their children until a signal stops the operator. No namespaces means all."""
    registry, kopf_api.iter_jsonlines = kopf.OperatorRegistry(), read_lines

    @kopf.on.login(registry=registry)
    async def login(**_: Any) -> kopf.ConnectionInfo:
        await api.reread_credentials()
        return kopf.ConnectionInfo(**asdict(await api.credentials()), expiration=datetime.now(UTC) + _LOGIN_LIFETIME)

    @kopf.on.event(GROUP, VERSION, PLURAL, registry=registry)
    async def job_event(event: kopf.RawEvent, **_: Any) -> None:
        jobs.job_event(dict(event["object"]), event["type"])

    async def child_event(event: kopf.RawEvent, resource: kopf.Resource, **_: Any) -> None:
        jobs.child_event(resource.plural, dict(event["object"]), event["type"])

    children = [(*api_version(plural).rpartition("/")[::2], plural) for plural in watched_children(settings)]
    for group, version, plural in children:
        kopf.on.event(group, version, plural, id=plural, registry=registry)(child_event)

    @kopf.on.cleanup(registry=registry)
    async def cleanup(**_: Any) -> None:
        leadership.cancel()
        await asyncio.wait([leadership])

    await kopf.operator(
        registry=registry,
        settings=_kopf_settings(children),
        clusterwide=not namespaces,
        namespaces=namespaces,
        standalone=True,
        identity=cast(Any, "elasticjob"),  # kopf's default fails for a user without a name
    )


def _kopf_settings(children: Sequence[tuple[str, ...]]) -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # it would need the right to watch CRDs and namespaces
    settings.persistence.finalizer = f"{GROUP}/unused"
    settings.persistence.diffbase_storage = _NoDiffs()
    settings.networking.connect_timeout = 10
    settings.networking.request_timeout = 60
    settings.networking.error_backoffs = [1, 1, 2, 3, *[5] * 720]  # outlast an hour without an API server
    settings.watching.chunk_size = 200  # listing everything at once would raise peak memory
    settings.queueing.idle_timeout = 0.1  # kopf keeps a task for each object, and waits for them all at exit
    for group, version, plural in children:
        settings.watching.label_selectors[group, version, plural] = ROLE_LABEL
    return settings
