"""Tracks which machines are tainted for removal."""

import logging
from collections.abc import Callable, Collection

from elasticjob.api.model import Json
from elasticjob.controller.kube import optional_watch
from elasticjob.controller.kube.client import ApiError, Kube

log = logging.getLogger(__name__)

_RETRY_SECONDS = 300


class Machines:
    """Watches the cluster's Nodes, and keeps only the taints that announce a machine's removal."""

    def __init__(self, api: Kube, removal_taints: Collection[str]) -> None:
        self._api, self._keys = api, removal_taints
        self._taints: dict[str, list[str]] = {}
        self._on_taint: Callable[[str], None] = lambda _: None
        self._has_warned = False

    def removal_taint(self, node: str | None, tolerated: Collection[str]) -> str | None:
        """Returns a removal taint on the machine whose key is not in `tolerated`, or None.

        An empty key tolerates all.
        """
        taints = () if "" in tolerated else self._taints.get(node or "", ())
        return next((key for key in taints if key not in tolerated), None)

    async def watch(self, on_taint: Callable[[str], None]) -> None:
        """Watches until cancelled, and calls `on_taint` with the name of each machine that gets a removal taint."""
        self._taints, self._on_taint = {}, on_taint
        if self._keys:
            await optional_watch.follow(self._api, "/api/v1/nodes", {}, self._trim, self, _RETRY_SECONDS)

    def listed(self, bodies: list[Json], listed_version: int) -> None:
        self._taints = {}
        for body in bodies:
            self.changed(body, is_deleted=False)

    def changed(self, body: Json, is_deleted: bool) -> None:
        before = self._taints.pop(body["name"], None)
        if body["taints"] and not is_deleted:
            self._taints[body["name"]] = body["taints"]
            if body["taints"] != before:
                self._on_taint(body["name"])

    def refused(self, error: ApiError) -> None:
        if not self._has_warned:
            log.warning("Jobs will leave a machine only when their pods are evicted, and not at its taint: %s", error)
        self._taints, self._has_warned = {}, True

    def _trim(self, node: Json) -> Json:
        """Reduces a Node to its name and removal taints.

        PreferNoSchedule is ignored, because the replacement pod could land on the same machine.
        """
        firm = (taint for taint in node["spec"].get("taints", []) if taint["effect"] != "PreferNoSchedule")
        return {"name": node["metadata"]["name"], "taints": [t["key"] for t in firm if t["key"] in self._keys]}
