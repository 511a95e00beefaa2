"""Tracks the PodDisruptionBudgets that count by a job's `replicas`, which `sizing.set_replicas` then sets."""

import asyncio
from collections.abc import Callable, Mapping, Sequence

from elasticjob.api.job import WORKER, ElasticJob
from elasticjob.api.model import Json
from elasticjob.controller.kube import client, optional_watch
from elasticjob.controller.kube.client import ApiError, Kube

_RETRY_SECONDS = 300
_ALL: list[str | None] = [None]


def selects(selector: Json, labels: Mapping[str, str]) -> bool:
    """Whether a label selector matches those labels."""

    def holds(key: str, operator: str, values: Sequence[str] = ()) -> bool:
        is_found = labels.get(key) in values if operator.endswith("In") else key in labels
        return is_found != ("Not" in operator)

    has_labels = selector.get("matchLabels", {}).items() <= labels.items()
    return has_labels and all(holds(**expression) for expression in selector.get("matchExpressions", ()))


class Budgets:
    """Watches the PodDisruptionBudgets that need their pods' owners to have a scale."""

    def __init__(self, api: Kube, namespaces: Sequence[str]) -> None:
        """With no `namespaces`, it watches all."""
        self._api, self._watches = api, {namespace: _Watch() for namespace in [*namespaces] or _ALL}

    def cover(self, job: ElasticJob) -> bool:
        """Whether one of them selects the job's workers."""
        namespace, labels = job.metadata.namespace, job.spec.template_metadata("labels") | job.labels(WORKER)
        found = (watch.selectors.get(namespace, {}) for watch in self._watches.values())
        return any(selects(selector, labels) for by_name in found for selector in by_name.values())

    async def watch(self, on_budget: Callable[[str], None]) -> None:
        """Watches until cancelled, and calls `on_budget` with the namespace of each new or changed one."""
        async with asyncio.TaskGroup() as tasks:
            for namespace, watch in self._watches.items():
                watch.on_budget, where = on_budget, client.path("poddisruptionbudgets", namespace, version="policy/v1")
                tasks.create_task(optional_watch.follow(self._api, where, {}, _trim, watch, _RETRY_SECONDS))


class _Watch:
    def __init__(self) -> None:
        self.selectors: dict[str, dict[str, Json]] = {}  # by the budget's namespace and name
        self.on_budget: Callable[[str], None] = lambda _: None

    def listed(self, bodies: list[Json], listed_version: int) -> None:
        self.selectors = {}
        for body in bodies:
            self.changed(body, is_deleted=False)

    def changed(self, body: Json, is_deleted: bool) -> None:
        by_name = self.selectors.setdefault(body["namespace"], {})
        before = by_name.pop(body["name"], None)
        if body["selector"] is not None and not is_deleted:
            by_name[body["name"]] = body["selector"]
            if body["selector"] != before:
                self.on_budget(body["namespace"])
        elif not by_name:
            del self.selectors[body["namespace"]]

    def refused(self, error: ApiError) -> None:
        self.selectors = {}


def _trim(budget: Json) -> Json:
    """Reduces a budget to its name, and its selector unless it has a plain number as its minimum."""
    metadata, spec = budget["metadata"], budget.get("spec", {})
    selector = None if isinstance(spec.get("minAvailable"), int) else spec.get("selector")
    return {"namespace": metadata["namespace"], "name": metadata["name"], "selector": selector}
