"""Connects kopf's watches to the reconcilers. The only module that uses kopf.

There are only event handlers here. kopf's other handlers, timers and daemons would put finalizers and
annotations on jobs and pods, and a job must be deletable while the operator is down.
"""

import asyncio
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, cast

import kopf

from elasticjob.api.job import GROUP, PLURAL, ROLE_LABEL, VERSION
from elasticjob.api.model import Json
from elasticjob.controller.children.common import owner_uid
from elasticjob.controller.kube import Kube
from elasticjob.controller.reconciler import WATCHED_CHILDREN, Reconciler
from elasticjob.controller.settings import Settings

_LOGIN_LIFETIME = timedelta(minutes=10)  # well within that of a service account's token


class Jobs:
    """The running reconcilers, by their job's UID."""

    def __init__(self, api: Kube, settings: Settings, tunnelled: bool) -> None:
        self._new_reconciler = partial(Reconciler, api=api, settings=settings, tunnelled=tunnelled)
        self._running: dict[str, tuple[Reconciler, asyncio.Task[None]]] = {}

    def job_event(self, body: Json, deleted: bool) -> None:
        uid = body["metadata"]["uid"]
        if uid in self._running:
            reconciler, task = self._running[uid]
            if deleted:
                task.cancel()
            else:
                reconciler.job_changed(body)
        elif not deleted:
            reconciler = self._new_reconciler(body)
            task = asyncio.create_task(reconciler.run())
            task.add_done_callback(lambda _: self._running.pop(uid))
            self._running[uid] = reconciler, task

    def child_event(self, plural: str, body: Json, deleted: bool) -> None:
        # A reconciler that starts later lists its children itself.
        if entry := self._running.get(owner_uid(body) or ""):
            entry[0].child_changed(plural, body, deleted)

    async def stop(self) -> None:
        tasks = [task for _, task in self._running.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def run(api: Kube, settings: Settings, tunnelled: bool, health_port: int | None) -> None:
    jobs = Jobs(api, settings, tunnelled)
    registry = kopf.OperatorRegistry()

    @kopf.on.login(registry=registry)
    async def login(**_: Any) -> kopf.ConnectionInfo:
        return kopf.ConnectionInfo(**asdict(await api.credentials()), expiration=datetime.now(UTC) + _LOGIN_LIFETIME)

    @kopf.on.event(GROUP, VERSION, PLURAL, registry=registry)
    async def job_event(event: kopf.RawEvent, **_: Any) -> None:
        jobs.job_event(dict(event["object"]), event["type"] == "DELETED")

    async def child_event(event: kopf.RawEvent, resource: kopf.Resource, **_: Any) -> None:
        jobs.child_event(resource.plural, dict(event["object"]), event["type"] == "DELETED")

    for plural in WATCHED_CHILDREN:
        kopf.on.event("", "v1", plural, id=plural, registry=registry)(child_event)

    @kopf.on.cleanup(registry=registry)
    async def cleanup(**_: Any) -> None:
        await jobs.stop()

    await kopf.operator(
        registry=registry,
        settings=_kopf_settings(),
        clusterwide=True,
        standalone=True,
        identity=cast(Any, "elasticjob"),  # its own guess fails for a user without a name
        liveness_endpoint=f"http://0.0.0.0:{health_port}/healthz" if health_port else None,
    )


def _kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # it would need the right to watch CRDs and namespaces
    settings.persistence.finalizer = f"{GROUP}/unused"
    settings.networking.connect_timeout = 10
    settings.networking.request_timeout = 60
    settings.networking.error_backoffs = [1, 1, 2, 3, *[5] * 720]  # outlast an hour without an API server
    for plural in WATCHED_CHILDREN:
        settings.watching.label_selectors["", "v1", plural] = ROLE_LABEL
    return settings
