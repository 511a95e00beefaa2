"""Reduces a Kubernetes pod object to the facts that the rules use."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from datetime import datetime

from elasticjob.api.job import RENDEZVOUS, ROLE_LABEL
from elasticjob.api.model import Json
from elasticjob.api.terms import Reason
from elasticjob.controller.etcd import manifests as etcd
from elasticjob.controller.planning.snapshot import Exit, Phase, Pod, Problem
from elasticjob.controller.queueing.kueue.workload import WORKLOAD_ANNOTATION

HALT_DEADLINE = 1  # the activeDeadlineSeconds that stops a pod without deleting it

_ORDINARY_WAITS = {"ContainerCreating", "PodInitializing"}
# The kubelet alternates between these, which would rewrite the status each time.
_PULL_FAILURES = {"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"}
_TOLERATED_BY_ALL = {"node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"}
_LOST_WITH_THE_NODE = {"ContainerStatusUnknown", "Unknown"}


class PodObserver:
    """Reads pods, and remembers when it first saw each one and its current phase.

    Those ages are on the operator's clock. They start again when the operator restarts, which only delays a timeout.
    """

    def __init__(
        self,
        reason_to_leave: Callable[[str | None, Collection[str]], str | None] = lambda *_: None,
        topology_of: Callable[[str | None], tuple[str, ...]] = lambda _: (),
    ) -> None:
        """`reason_to_leave` is given a pod's machine and the keys of its tolerations."""
        self._reason_to_leave, self._topology_of = reason_to_leave, topology_of
        self._seen: dict[str, tuple[float, Phase, float]] = {}

    def observe(self, bodies: Iterable[Json], now: datetime, clock: float, trainer: str = "") -> dict[str, Pod]:
        before, self._seen = self._seen, {}
        pods = {}
        for body in bodies:
            pod = read_pod(body, now, trainer)
            first, phase, since = before.get(pod.uid, (clock, pod.phase, clock))
            since = since if phase is pod.phase else clock
            self._seen[pod.uid] = first, pod.phase, since
            reason = self._reason_to_leave(pod.node, [t.get("key", "") for t in body["spec"].get("tolerations", ())])
            why = pod.disruption and (reason or pod.disruption)
            pods[pod.name] = replace(
                pod,
                age=clock - first,
                phase_age=clock - since,
                reason_to_leave=reason,
                disruption=why,
                topology=self._topology_of(pod.node),
            )
        return pods


def trim_pod(body: Json) -> Json:
    """Returns a pod without the parts that `read_pod` does not need, which would be most of the operator's memory."""
    metadata, spec = body["metadata"], body["spec"]
    kept = _only(
        metadata, "name", "namespace", "uid", "resourceVersion", "deletionTimestamp", "deletionGracePeriodSeconds"
    )
    kept["labels"] = _only(metadata.get("labels", {}), ROLE_LABEL)
    if workload := _only(metadata.get("annotations", {}), WORKLOAD_ANNOTATION):
        kept["annotations"] = workload
    own = _only(spec, "nodeName", "activeDeadlineSeconds", "terminationGracePeriodSeconds")
    own["containers"] = [_only(container, "name") for container in spec["containers"]]
    if tolerations := [t for t in spec.get("tolerations", ()) if t.get("key") not in _TOLERATED_BY_ALL]:
        own["tolerations"] = tolerations
    status = _only(body.get("status", {}), "phase", "podIP", "startTime", "reason", "message")
    if conditions := body.get("status", {}).get("conditions"):
        status["conditions"] = [found for found in conditions if found["type"] in ("PodScheduled", "DisruptionTarget")]
    for kind in body.get("status", {}).keys() & {"containerStatuses", "initContainerStatuses"}:
        status[kind] = [_only(container, "name", "state") for container in body["status"][kind]]
    return {"metadata": kept, "spec": own, "status": status}


def trim_child(body: Json) -> Json:
    """Returns a Secret, a Service, an EndpointSlice or a NetworkPolicy with only the fields that the operator reads."""
    metadata = _only(body["metadata"], "name", "uid", "resourceVersion", "annotations")
    spec = _only(body.get("spec", {}), "clusterIP")
    return {"metadata": metadata, "spec": spec, "endpoints": body.get("endpoints")}


def _only(values: Json, *names: str) -> Json:
    return {name: values[name] for name in names if name in values}


def read_pod(body: Json, now: datetime, trainer: str = "") -> Pod:
    """Returns the facts of a pod, apart from its ages.

    The main container is found by name, because a webhook may put another first.
    """
    metadata, spec, status = body["metadata"], body["spec"], body.get("status", {})
    role, names = metadata.get("labels", {}).get(ROLE_LABEL, ""), [c["name"] for c in spec["containers"]]
    wanted = etcd.CONTAINER if role == RENDEZVOUS else trainer
    name = wanted if wanted in names else names[0]  # a pod that is leaving may be from an older template
    state: Json = next((c.get("state", {}) for c in status.get("containerStatuses", []) if c["name"] == name), {})
    active = status.get("phase") not in ("Succeeded", "Failed")
    exit_ = _exit(state, status)

    if exit_ or not active:
        phase = Phase.ENDED
    elif "running" in state:
        phase = Phase.RUNNING
    elif status.get("startTime"):
        phase = Phase.CREATING
    else:
        phase = Phase.BOUND if spec.get("nodeName") else Phase.UNSCHEDULED

    deadline = metadata.get("deletionTimestamp")
    return Pod(
        name=metadata["name"],
        uid=metadata["uid"],
        role=role,
        phase=phase,
        node=spec.get("nodeName"),
        address=status.get("podIP"),
        exit=exit_,
        problem=_problem(status, role) if phase not in (Phase.RUNNING, Phase.ENDED) else None,
        disruption=_disruption(status, exit_, active) or ("it was deleted" if deadline else None),
        active=active,
        deleting=bool(deadline),
        grace_left=(datetime.fromisoformat(deadline) - now).total_seconds() if deadline else None,
        deletion_grace=metadata.get("deletionGracePeriodSeconds", 0),
        grace_seconds=spec.get("terminationGracePeriodSeconds"),
        halted=spec.get("activeDeadlineSeconds") == HALT_DEADLINE,
        workload=metadata.get("annotations", {}).get(WORKLOAD_ANNOTATION),
    )


def _exit(trainer_state: Json, status: Json) -> Exit | None:
    if ended := trainer_state.get("terminated"):
        # A pod that overran its own storage limit or deadline says so only at the pod's level.
        reason = status.get("reason") or ended.get("reason", "")
        return Exit(ended["exitCode"], reason, ended.get("message") or status.get("message", ""))
    if status.get("phase") == "Failed":
        for container in status.get("initContainerStatuses", []):
            ended = container.get("state", {}).get("terminated")
            if ended and ended["exitCode"]:
                lost = ended.get("reason") in _LOST_WITH_THE_NODE
                reason = ended["reason"] if lost else f"init container {container['name']}"
                return Exit(ended["exitCode"], reason, ended.get("message", ""))
    return None


def _disruption(status: Json, exit_: Exit | None, active: bool) -> str | None:
    """Returns why the cluster is ending the pod, or None if it is not."""
    target = _condition(status, "DisruptionTarget")
    if target.get("status") == "True":
        return f"it was disrupted ({target.get('reason')})"
    if exit_ and exit_.reason in _LOST_WITH_THE_NODE:
        return "its node lost track of it"
    if exit_ is None and not active:
        return f"its node rejected it ({status.get('reason')}: {status.get('message')})"
    return None


def _problem(status: Json, role: str) -> Problem | None:
    """Returns why the pod has not started, if Kubernetes gives a reason."""
    scheduled = _condition(status, "PodScheduled")
    if scheduled.get("status") == "False":
        return Problem(
            scheduled.get("reason", Reason.UNSCHEDULABLE), scheduled.get("message", ""), needs_a_person=False
        )
    for container in (*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])):
        waiting = container.get("state", {}).get("waiting", {})
        reason = waiting.get("reason")
        is_etcd = (role, container["name"]) == (RENDEZVOUS, etcd.CONTAINER)
        if is_etcd and "container has runAsNonRoot" in waiting.get("message", ""):
            return Problem(Reason.RUNS_AS_ROOT, waiting["message"], needs_a_person=False)
        if reason and reason not in _ORDINARY_WAITS:
            return Problem(Reason.IMAGE_PULL_FAILED if reason in _PULL_FAILURES else reason, waiting.get("message", ""))
    return None


def _condition(status: Json, kind: str) -> Json:
    return next((condition for condition in status.get("conditions", []) if condition["type"] == kind), {})
