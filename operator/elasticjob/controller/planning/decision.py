"""What a decision can ask for. Carrying out an action twice does no harm."""

from dataclasses import dataclass

from elasticjob.api.status import Status
from elasticjob.controller.planning.snapshot import Pod, Readiness
from elasticjob.protocol.records import Round


@dataclass(frozen=True)
class CreateRendezvous:
    """Create the etcd pod, with whatever it needs."""


@dataclass(frozen=True)
class CreateService:
    """Create the Service in front of etcd."""


@dataclass(frozen=True)
class CreateSecret:
    """Create the Secret with the job's certificates."""


@dataclass(frozen=True)
class CreateNetworkPolicy:
    """Create the job's NetworkPolicy, or bring it up to date."""


@dataclass(frozen=True)
class RouteService:
    """Point that Service at etcd's pod."""

    address: str  # of etcd's pod


@dataclass(frozen=True)
class RemoveRendezvous:
    """Delete etcd's Service, EndpointSlice and Secret."""


@dataclass(frozen=True)
class CreateWorkers:
    """Create the pods of these workers."""

    names: tuple[str, ...]
    etcd_address: str


@dataclass(frozen=True)
class CreateMarker:
    """Create a pod on that faulty machine, for the workers to keep away from."""

    name: str
    node: str


@dataclass(frozen=True)
class CreateWorkload:
    """Ask Kueue for the quota of the job's minimum, or of one further pod."""

    name: str


@dataclass(frozen=True)
class UpdateWorkload:
    """Tell Kueue how a Workload stands."""

    name: str
    readiness: Readiness
    workers: int  # that it is still needed for
    release: bool = False  # it was evicted, and its pods are gone
    finish: bool = False


@dataclass(frozen=True)
class DeleteWorkload:
    """Delete a Workload, which frees its quota."""

    name: str


@dataclass(frozen=True)
class ApplyPodGroup:
    """Create the job's PodGroup, or give it that size."""

    size: int


@dataclass(frozen=True)
class DeletePodGroup:
    """Delete the job's PodGroup."""


@dataclass(frozen=True)
class DeletePod:
    """Delete a pod that the job no longer needs."""

    pod: Pod
    at_once: bool = False  # it has nothing to save, or can't save it


@dataclass(frozen=True)
class HaltPod:
    """Stop a pod's containers, but keep the pod and so its log."""

    pod: Pod


@dataclass(frozen=True)
class DeleteJob:
    """Delete the job itself, because its ttlSecondsAfterFinished has passed."""


@dataclass(frozen=True)
class Announce:
    """Tell the agents of the next round, or with None, that it is called off."""

    order: Round | None


@dataclass(frozen=True)
class Edit:
    """Change one round in torchrun's own state. It lapses if the state has moved on to another."""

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
    """An action in a few words, for the log."""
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
    """The result of one pass. The status is written first; events and actions follow only if that write wins."""

    status: Status
    actions: tuple[Action, ...] = ()
    events: tuple[Event, ...] = ()
    wake_in: float | None = None
    logs_wanted: tuple[str, ...] = ()  # if any: fetch these pods' logs, and decide again instead
    trace: tuple[str, ...] = ()  # if it was asked for: a line for each rule that changed something
