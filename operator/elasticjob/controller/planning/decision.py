"""Defines a decision and the actions that it can ask for. Carrying out an action twice does no harm."""

from dataclasses import dataclass

from elasticjob.api.status import Status
from elasticjob.controller.planning.snapshot import Pod, Readiness
from elasticjob.protocol.records import Round


@dataclass(frozen=True)
class CreateRendezvous:
    """Creates the etcd pod, with the Secret, the Service and the NetworkPolicy that it needs."""


@dataclass(frozen=True)
class CreateService:
    """Creates the Service in front of etcd."""


@dataclass(frozen=True)
class CreateSecret:
    """Creates the Secret with the job's certificates."""


@dataclass(frozen=True)
class CreateNetworkPolicy:
    """Creates the job's NetworkPolicy, or brings it up to date."""


@dataclass(frozen=True)
class RouteService:
    """Points etcd's Service at etcd's pod."""

    address: str  # of etcd's pod


@dataclass(frozen=True)
class RemoveRendezvous:
    """Deletes etcd's Service, EndpointSlice and Secret."""


@dataclass(frozen=True)
class CreateWorkers:
    """Creates the pods of these workers."""

    names: tuple[str, ...]
    etcd_address: str


@dataclass(frozen=True)
class CreateMarker:
    """Creates a marker pod on a faulty machine. The workers have an anti-affinity to it."""

    name: str
    node: str


@dataclass(frozen=True)
class CreateWorkload:
    """Asks Kueue for the quota of the job's minimum, or of one further pod."""

    name: str


@dataclass(frozen=True)
class UpdateWorkload:
    """Reports the state of a Workload's pods to Kueue."""

    name: str
    readiness: Readiness
    workers: int  # how many workers still need it
    release: bool = False  # it was evicted, and its pods are gone
    finish: bool = False


@dataclass(frozen=True)
class DeleteWorkload:
    """Deletes a Workload, which frees its quota."""

    name: str


@dataclass(frozen=True)
class ApplyPodGroup:
    """Creates the job's PodGroup, or gives it that size."""

    size: int


@dataclass(frozen=True)
class DeletePodGroup:
    """Deletes the job's PodGroup."""


@dataclass(frozen=True)
class DeletePod:
    """Deletes a pod that the job no longer needs."""

    pod: Pod
    at_once: bool = False  # with a grace period of 1 s, because it has nothing to save or can't save it


@dataclass(frozen=True)
class HaltPod:
    """Stops a pod's containers, but keeps the pod and so its log."""

    pod: Pod


@dataclass(frozen=True)
class DeleteJob:
    """Deletes the job itself, because its ttlSecondsAfterFinished has passed."""


@dataclass(frozen=True)
class Announce:
    """Tells the agents of the next round or, with None, that it is cancelled."""

    order: Round | None


@dataclass(frozen=True)
class Edit:
    """Changes one round in torchrun's rendezvous state. It does nothing if that state has moved on to another round."""

    round: int
    min_nodes: int
    dismiss: frozenset[str] = frozenset()
    reopen: bool = False
    end_last_call: bool = False


Order = Round | Announce
WorkloadAction = CreateWorkload | UpdateWorkload | DeleteWorkload
SchedulingAction = WorkloadAction | ApplyPodGroup | DeletePodGroup

Action = (
    CreateRendezvous
    | CreateService
    | CreateSecret
    | CreateNetworkPolicy
    | RouteService
    | RemoveRendezvous
    | CreateWorkers
    | CreateMarker
    | SchedulingAction
    | DeletePod
    | HaltPod
    | DeleteJob
    | Edit
    | Order
)


def describe(action: Action) -> str:
    """Returns a few words about an action, for the log."""
    match action:
        case DeletePod(pod=pod) | HaltPod(pod=pod):
            return f"{type(action).__name__}({pod.name})"
        case CreateWorkers(names=names):
            return f"CreateWorkers({', '.join(names)})"
        case Round():
            return f"Round({action.number}, {action.stop or 'start'})"
        case Announce(order=order):
            return f"Announce({order and order.number})"
    return repr(action)


@dataclass(frozen=True)
class Event:
    """A Kubernetes Event to post on the job."""

    reason: str
    message: str
    warning: bool = False


@dataclass(frozen=True)
class Decision:
    """The result of one pass. The status is written first; events and actions follow only if that write succeeds."""

    status: Status
    actions: tuple[Action, ...] = ()
    events: tuple[Event, ...] = ()
    wake_in: float | None = None
    logs_wanted: tuple[str, ...] = ()  # if any: fetch these pods' logs, and decide again instead
    trace: tuple[str, ...] = ()  # if it was asked for: a line for each rule that changed something
