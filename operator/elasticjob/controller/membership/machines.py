"""Tracks which machines are about to be removed, are condemned by a health monitor, or have been proved faulty."""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import datetime, timedelta

from elasticjob.api.model import Json
from elasticjob.api.status import NodeFault
from elasticjob.controller.kube import optional_watch
from elasticjob.controller.kube.client import ApiError, Kube
from elasticjob.controller.planning.snapshot import can_wait

log = logging.getLogger(__name__)

UNSCHEDULABLE = "node.kubernetes.io/unschedulable"  # the taint of a cordon

_RETRY_SECONDS = 300
_AVOIDED_FOR, _MOST_AVOIDED = timedelta(days=1), 16

_Signs = dict[str, str]  # the reasons to leave a machine, in words, by the key of a toleration that keeps a pod there


class Machines:
    """Watches the cluster's Nodes, and keeps only their places in the network and the reasons to leave one."""

    def __init__(
        self,
        api: Kube,
        removal_taints: Collection[str],
        fault_conditions: Collection[str],
        topology_labels: Sequence[str] = (),
    ) -> None:
        self._labels, self._topologies = topology_labels, dict[str, tuple[str, ...]]()
        self._api, self._taints, self._conditions = api, removal_taints, fault_conditions
        self._signs: dict[str, _Signs] = {}
        self._faults: dict[str, datetime] = {}  # when a job has last proved a machine faulty
        self._on_sign: Callable[[str], None] = lambda _: None
        self._has_warned = False

    def reason_to_leave(self, node: str | None, tolerated: Collection[str]) -> str | None:
        """Returns why a pod with those tolerations' keys is to leave the machine, or None.

        An empty key tolerates all, also a cordon, so the pod's replacement could land on the same machine.
        """
        signs = {} if "" in tolerated else self._signs.get(node or "", {})
        reasons = (f"{node} {words}" for key, words in signs.items() if key not in tolerated)
        return min(reasons, key=can_wait, default=None)

    def topology_of(self, node: str | None) -> tuple[str, ...]:
        """Returns the values of the machine's topology labels, or () if it has none."""
        return self._topologies.get(node or "", ())

    def note_faults(self, faults: Iterable[NodeFault]) -> None:
        """Takes note of the machines that a job has proved faulty."""
        for fault in faults:
            self._faults[fault.node_name] = max(fault.time, self._faults.get(fault.node_name, fault.time))

    def to_avoid(self, now: datetime) -> list[str]:
        """Returns the latest machines that any job has proved faulty within a day."""
        self._faults = {node: time for node, time in self._faults.items() if now - time < _AVOIDED_FOR}
        return sorted(self._faults, key=self._faults.__getitem__)[-_MOST_AVOIDED:]

    async def watch(self, on_sign: Callable[[str], None]) -> None:
        """Watches until cancelled, and calls `on_sign` with the name of each machine that gets a reason to leave."""
        self._signs, self._on_sign = {}, on_sign
        if self._taints or self._conditions or self._labels:
            await optional_watch.follow(self._api, "/api/v1/nodes", {}, self.trim, self, _RETRY_SECONDS)

    def listed(self, bodies: list[Json], listed_version: int) -> None:
        self._signs, self._topologies = {}, {}
        for body in bodies:
            self.changed(body, is_deleted=False)

    def changed(self, body: Json, is_deleted: bool) -> None:
        before = self._signs.pop(body["name"], None)
        self._topologies.pop(body["name"], None)
        if any(body["topology"]) and not is_deleted:
            self._topologies[body["name"]] = body["topology"]
        if body["signs"] and not is_deleted:
            self._signs[body["name"]] = body["signs"]
            if body["signs"] != before:
                self._on_sign(body["name"])

    def refused(self, error: ApiError) -> None:
        if not self._has_warned:
            log.warning("Jobs will leave a tainted or faulty machine only when their pods are evicted: %s", error)
        self._signs, self._has_warned = {}, True

    def trim(self, node: Json) -> Json:
        """Reduces a Node to its name, its topology and the reasons to leave it.

        PreferNoSchedule is ignored, and so is a fault without a cordon, because the replacement could land there too.
        """
        firm = (taint["key"] for taint in node["spec"].get("taints", []) if taint["effect"] != "PreferNoSchedule")
        signs = {key: f"is tainted with {key}" for key in firm if key in self._taints}
        holding = (found["type"] for found in node.get("status", {}).get("conditions", []) if found["status"] == "True")
        if node["spec"].get("unschedulable") and (faults := sorted(set(holding).intersection(self._conditions))):
            signs[UNSCHEDULABLE] = f"is cordoned with the condition {faults[0]}"
        topology = tuple(node["metadata"].get("labels", {}).get(label, "") for label in self._labels)
        return {"name": node["metadata"]["name"], "topology": topology, "signs": signs}
