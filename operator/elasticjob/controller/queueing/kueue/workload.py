"""Builds a job's Workloads, and gives its pods the placement that Kueue has chosen."""

from collections.abc import Iterable

from elasticjob.api.job import QUEUE_LABEL, RENDEZVOUS, SCHEDULING, WORKER, ElasticJob
from elasticjob.api.model import Json
from elasticjob.controller.etcd import manifests as etcd
from elasticjob.controller.launchers.managed import pod as managed
from elasticjob.controller.objects import common
from elasticjob.controller.settings import Settings

GROUP = "kueue.x-k8s.io"
API_VERSION = f"{GROUP}/v1beta2"
PRIORITY_LABEL = f"{GROUP}/priority-class"
WORKLOAD_ANNOTATION = f"{GROUP}/workload"  # on a pod

_TIME_LIMIT_LABEL = f"{GROUP}/max-exec-time-seconds"
_SURPLUS_BELOW = 2**30  # above any PriorityClass, so all minimums come first and surplus pods keep their order
_LOWEST = -(2**31)


def minimum(job: ElasticJob, settings: Settings, priority: int, priority_class: Json | None) -> Json:
    """Builds the Workload for the job's minimum and its etcd."""
    assert job.status.queue
    workers = _workers(job, settings, job.status.queue.nodes)
    store = {"name": RENDEZVOUS, "count": 1, "template": {"spec": etcd.pod(job, "", settings.etcd)["spec"]}}
    spec: Json = {"podSets": [workers, store], "priority": priority}
    if priority_class:
        spec["priorityClassRef"] = priority_class
    if limit := job.metadata.labels.get(_TIME_LIMIT_LABEL):
        spec["maximumExecutionTimeSeconds"] = int(limit) if limit.isdecimal() else limit  # the API server refuses that
    return _workload(job, job.status.queue.workload, spec)


def surplus(job: ElasticJob, settings: Settings, name: str, priority: int) -> Json:
    """Builds the Workload for one pod above the minimum. `priority` is the job's own."""
    spec = {"podSets": [_workers(job, settings, 1)], "priority": max(priority - _SURPLUS_BELOW, _LOWEST)}
    return _workload(job, name, spec)


def assignment(workload: Json, role: str) -> Json | None:
    """Returns Kueue's podSetAssignment for the pods of that role, or None if the Workload holds no quota."""
    assignments = (workload.get("status", {}).get("admission") or {}).get("podSetAssignments", [])
    return next((found for found in assignments if found["name"] == role), None)


def place(pod: Json, workload: Json, assigned: Json, flavors: Iterable[Json]) -> None:
    """Adds to the pod the labels, node selectors and tolerations that its flavors and admission checks ask for."""
    metadata, spec, status = pod["metadata"], pod["spec"], workload["status"]
    metadata["labels"].pop(QUEUE_LABEL, None)  # or Kueue might count the pod a second time
    metadata["labels"] |= {
        f"{GROUP}/podset": assigned["name"],
        f"{GROUP}/local-queue-name": workload["spec"]["queueName"],
    }
    metadata["annotations"][WORKLOAD_ANNOTATION] = workload["metadata"]["name"]
    checks = (update for check in status.get("admissionChecks", []) for update in check.get("podSetUpdates", []))
    updates = [{"nodeSelector": f.get("nodeLabels", {}), "tolerations": f.get("tolerations", [])} for f in flavors]
    for update in (*updates, *(update for update in checks if update["name"] == assigned["name"])):
        for kind in ("labels", "annotations"):
            metadata[kind] |= update.get(kind, {})
        spec["nodeSelector"] = (spec.get("nodeSelector") or {}) | update.get("nodeSelector", {})
        own = spec.get("tolerations") or []
        spec["tolerations"] = [*own, *(more for more in update.get("tolerations", []) if more not in own)]
    if "topologyAssignment" in assigned:  # Kueue then picks each pod's machine, and lifts the gate
        spec["schedulingGates"] = [*(spec.get("schedulingGates") or []), {"name": f"{GROUP}/topology"}]
        if not any(name.startswith(f"{GROUP}/podset-") for name in metadata["annotations"]):
            metadata["annotations"][f"{GROUP}/podset-unconstrained-topology"] = "true"


def _workers(job: ElasticJob, settings: Settings, count: int) -> Json:
    spec = job.spec.template["spec"]
    if job.spec.managed:  # the agent's init container counts if the trainer requests less
        spec = spec | {"initContainers": [*(spec.get("initContainers") or []), managed.installer(job, settings.agent)]}
    return {"name": WORKER, "count": count, "template": {"spec": spec}} | _topology(job)


def _topology(job: ElasticJob) -> Json:
    """Returns the request that the template's annotations make. As in Kueue, only the strictest counts."""
    annotations = job.spec.template_metadata("annotations")
    for kind in ("required", "preferred", "unconstrained"):
        if value := annotations.get(f"{GROUP}/podset-{kind}-topology"):
            return {
                "topologyRequest": {kind: value.lower() in ("1", "t", "true") if kind == "unconstrained" else value}
            }
    return {}


def _workload(job: ElasticJob, name: str, spec: Json) -> Json:
    assert job.status.queue
    metadata = common.metadata(job, name, SCHEDULING)
    metadata["labels"][f"{GROUP}/job-uid"] = job.metadata.uid
    metadata["annotations"] = job.metadata.annotations
    spec = spec | {"queueName": job.status.queue.name}
    return {"apiVersion": API_VERSION, "kind": "Workload", "metadata": metadata, "spec": spec}
