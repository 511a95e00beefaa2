"""Defines the `Snapshot`, which holds everything that one decision may depend on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum, StrEnum, auto

from elasticjob.api.job import WORKER, ElasticJob
from elasticjob.controller.planning.children import Kind
from elasticjob.controller.planning.view import Outage, View
from elasticjob.controller.settings import Timeouts

_TIMEOUTS = Timeouts()
# Karpenter sets this before it launches the machine's replacement, which can take over ten minutes, and may lift it.
_SET_EARLY = "karpenter.sh/disrupted"
_KILL_SECONDS = 5


class Phase(Enum):
    """The stage that a pod's training container, or its etcd container, has reached."""

    UNSCHEDULED = auto()
    BOUND = auto()  # to a node whose kubelet has not answered yet
    CREATING = auto()
    RUNNING = auto()
    ENDED = auto()


@dataclass(frozen=True)
class Problem:
    """Why something has not started, as a condition's reason and message."""

    reason: str
    message: str
    needs_a_person: bool = True  # false if waiting may cure it


@dataclass(frozen=True)
class Exit:
    """How a container ended."""

    code: int
    reason: str = ""
    message: str = ""


def can_wait(reason_to_leave: str) -> bool:
    """Whether a pod with that reason to leave its machine may stay there until its replacement has joined."""
    return reason_to_leave.endswith(_SET_EARLY)


@dataclass(frozen=True)
class Pod:
    """The facts about one of the job's pods that the rules use."""

    name: str
    uid: str = ""
    role: str = WORKER
    phase: Phase = Phase.RUNNING
    node: str | None = None
    address: str | None = None
    age: float = 0.0  # seconds since this operator first saw it
    phase_age: float = 0.0  # seconds since this operator first saw it in this phase
    exit: Exit | None = None
    problem: Problem | None = None  # why it has not started
    disruption: str | None = None  # why the cluster, not the job, is ending it
    active: bool = True  # some container may still run, if only a sidecar
    deleting: bool = False
    grace_left: float | None = None  # once it is deleted: the seconds until it is killed
    deletion_grace: int = 0  # the grace period that the deletion gave it, in seconds
    grace_seconds: int | None = None
    halted: bool = False
    workload: str | None = None  # the Kueue Workload whose quota it uses
    reason_to_leave: str | None = None  # its machine is about to go or is condemned, and it does not tolerate that
    topology: tuple[str, ...] = ()  # its machine's place in the network, from the widest domain on

    @property
    def overdue_in(self) -> float | None:
        """The seconds until a deleted pod's machine is presumed gone, or None if the pod is not deleted."""
        return None if self.grace_left is None else self.grace_left + _KILL_SECONDS


class Readiness(StrEnum):
    """The reasons of a Workload's PodsReady condition, as Kueue names them."""

    WAITING = "WaitForStart"
    STARTED = "Started"
    RECOVERING = "WaitForRecovery"
    RECOVERED = "Recovered"


@dataclass(frozen=True)
class WorkloadReport:
    """What the operator tells Kueue about a Workload's pods."""

    readiness: Readiness
    workers: int  # how many workers still need it
    release: bool = False  # it was evicted, and its pods are gone
    finish: bool = False


@dataclass(frozen=True)
class Workload:
    """The facts about one of the job's Workloads, which are Kueue's requests for quota."""

    name: str
    holds_quota: bool = False
    is_admitted: bool = False  # its pods may run: it has passed all checks, and has not been evicted since
    is_finished: bool = False
    evicted_at: datetime | None = None
    why: str = ""  # Kueue's explanation, if it is not admitted
    readiness: Readiness = Readiness.WAITING
    workers: int = 1  # the worker pods that it is for, less those whose quota it has given back

    @property
    def report(self) -> WorkloadReport:
        return WorkloadReport(self.readiness, self.workers)


@dataclass(frozen=True)
class PodGroup:
    """The facts about the job's PodGroup."""

    size: int
    revision: str


@dataclass(frozen=True)
class Snapshot:
    """The job, its children and its etcd at one moment."""

    job: ElasticJob
    pods: Mapping[str, Pod] = field(default_factory=dict)
    service_address: str | None = None  # of etcd's Service, if that exists
    agent_image: str = ""  # the operator's current agent image
    rendezvous: View | Outage | None = None  # None until etcd has been tried
    refusal: Problem | None = None  # the API server's error for the last child that it would not create
    # The states of the children that have no field of their own, by name. A kind that is left out is left alone.
    children: Mapping[Kind, Mapping[str, object]] = field(default_factory=dict)
    # Each of these two is None until it has been listed, and a problem if it can't be.
    workloads: Mapping[str, Workload] | Problem | None = None
    pod_groups: Mapping[str, PodGroup] | Problem | None = None  # of the scheduler that the status names
    has_budget: bool = False  # a PodDisruptionBudget needs the job's `replicas`
    is_for_default_queue: bool = False
    machine_start_seconds: int = 0
    timeouts: Timeouts = _TIMEOUTS
    logs: Mapping[str, str] | None = None  # by pod; only fetched when a decision asks for them
