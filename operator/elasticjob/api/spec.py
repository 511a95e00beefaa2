"""What the user asks for. Rules that span fields are in `validation`."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field

from elasticjob.api.model import Json, StrictModel

MAX_NODES = 2048  # status lists every worker, and must stay well under etcd's object size limit
MAX_SPARES = 256
MAX_BACKOFF_LIMIT = 10_000
DAY = 24 * 3600
YEAR = 365 * DAY

NodeCount = Annotated[int, Field(ge=1, le=MAX_NODES)]


class Launcher(StrEnum):
    """What runs in the worker pods to start the training processes."""

    MANAGED = "Managed"
    TORCHRUN = "Torchrun"


class ResizePolicy(StrEnum):
    """What a change of nodes does to a script that does not use the library."""

    AUTO = "Auto"
    RESTART = "Restart"
    IN_PLACE = "InPlace"


class GangScheduler(StrEnum):
    """A scheduler that places a group of pods all together or not at all."""

    VOLCANO = "Volcano"
    SCHEDULER_PLUGINS = "SchedulerPlugins"


class ExitCodes(StrictModel):
    """A set of exit codes."""

    operator: Literal["In", "NotIn"]
    """Whether the rule is for these codes, or for all others."""

    values: list[Annotated[int, Field(ge=1, le=255)]] = Field(min_length=1, max_length=255)
    """Exit codes. A process that a signal ended has 128 plus the signal's number."""


class FailureRule(StrictModel):
    """What to do about a failure with certain exit codes."""

    action: Literal["FailJob", "Count", "Ignore"]
    """Fail the job at once, count the failure as usual, or retry without counting it."""

    on_exit_codes: ExitCodes
    """Compared with the exit code of the process or container that failed first."""


class FailurePolicy(StrictModel):
    """Which failures count, and how many the job may have."""

    backoff_limit: int = Field(6, ge=0, le=MAX_BACKOFF_LIMIT)
    """Retries for the whole job. Only its own failures count: a lost or preempted node is free."""

    reset_after_seconds: int = Field(3600, ge=1, le=YEAR)
    """This much training without a failure sets the count of failures back to zero."""

    join_timeout_seconds: int = Field(600, ge=1, le=DAY)
    """How long a started container may take to join the rendezvous."""

    rules: list[FailureRule] | None = Field(None, max_length=20)
    """Managed only. The first rule that matches decides. With none, the failure is counted."""

    progress_timeout_seconds: int | None = Field(None, ge=1, le=YEAR)
    """Managed only. With no optimizer step for this long, every process logs its stack and the round fails."""

    slow_nodes: Literal["Report", "Replace"] | None = None
    """Managed only. Replace moves a node that stays slow, if the job can train without it. Unset: Report."""


class Scheduling(StrictModel):
    """How the job shares the cluster with others."""

    surplus_priority_class_name: str | None = Field(None, max_length=253, pattern="^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")
    """For the pods above the minimum, so that other jobs can preempt them. The chart has elasticjob-surplus."""

    gang_timeout_seconds: int | None = Field(None, ge=1, le=DAY)
    """A job that holds only part of its minimum for this long frees those nodes, and tries again after a pause."""

    pod_group: GangScheduler | None = None
    """The job gets a PodGroup of this scheduler, which then places its minimum all together or not at all."""


class Spec(StrictModel):
    """The job that is wanted."""

    min_nodes: NodeCount
    """Training starts once this many nodes have joined, and pauses below it. A node is one worker pod."""

    max_nodes: NodeCount
    """The most nodes that the job may use."""

    template: Json
    """An ordinary pod template. Its first container trains. Its restartPolicy is always set to Never."""

    replicas: NodeCount | None = None
    """Nodes wanted now. Unset, it follows maxNodes. `kubectl scale` sets it, and an HPA needs it set."""

    spares: int | None = Field(None, ge=0, le=MAX_SPARES)
    """Managed only. Pods beyond the wanted nodes, which wait with the script loaded to take a lost node's place."""

    procs_per_node: int | None = Field(None, ge=1, le=1024)
    """Processes on each node. Unset: the command's own --nproc-per-node, else the GPU limit, else 1."""

    allowed_nodes: list[NodeCount] | None = Field(None, min_length=1, max_length=MAX_NODES)
    """Managed only. Train only at these sizes. The other pods wait as spares."""

    launcher: Launcher = Launcher.MANAGED
    """Managed injects an agent, and needs only PyTorch. Torchrun is PyTorch's own, and needs python-etcd too."""

    resize_policy: ResizePolicy | None = None
    """Auto (unset) resizes Trainer and Lightning as the same run, or holds them. InPlace fails them instead."""

    resume_args: list[Annotated[str, Field(max_length=2000, pattern=r"^[^\x00]*$")]] | None = Field(None, max_length=64)
    """Managed only. Added to the script's arguments, as typed, in every start after it has saved a checkpoint."""

    warm_start: bool | None = None
    """Managed only. Training processes are forked from one that has imported torch, unless this is false."""

    checkpoint_grace_seconds: int | None = Field(None, ge=0, le=DAY)
    """Managed only. Time from SIGTERM to SIGKILL on a planned change, and the pods' default grace. Unset: 90."""

    scale_up_delay_seconds: int | None = Field(None, ge=0, le=DAY)
    """Managed only. The least time between the start of a round and growing again. Unset: 0."""

    heartbeat_timeout_seconds: int = Field(10, ge=3, le=3600)
    """A node that stays silent for this long is evicted, and the others go on without it."""

    suspend: bool = False
    """Removes all pods. The job keeps its counters, and resumes when this is cleared."""

    active_deadline_seconds: int | None = Field(None, ge=1, le=YEAR)
    """The job fails this long after it started or last resumed."""

    ttl_seconds_after_finished: int | None = Field(None, ge=0, le=YEAR)
    """The job is deleted, with its pods and their logs, this long after it ends."""

    failure_policy: FailurePolicy = Field(default_factory=FailurePolicy)
    """What the job's own failures may cost."""

    scheduling: Scheduling = Field(default_factory=Scheduling)
    """How the job shares the cluster with others."""

    @property
    def wanted_nodes(self) -> int:
        """How many nodes the job asks for now."""
        return self.replicas or self.max_nodes

    @property
    def wanted_pods(self) -> int:
        return self.wanted_nodes + (self.spares or 0)

    @property
    def managed(self) -> bool:
        return self.launcher is Launcher.MANAGED

    @property
    def in_place(self) -> bool:
        return self.resize_policy is ResizePolicy.IN_PLACE

    @property
    def grace_seconds(self) -> int:
        return 90 if self.checkpoint_grace_seconds is None else self.checkpoint_grace_seconds

    @property
    def fewest_nodes(self) -> int:
        """The smallest size that the job can train at."""
        return min(self.allowed_nodes or [self.min_nodes])

    def size_with(self, available: int) -> int:
        """How many of that many nodes would train. Zero if they are too few."""
        most = min(available, self.wanted_nodes)
        return max((size for size in self.allowed_nodes or [most] if self.min_nodes <= size <= most), default=0)

    @property
    def on_host_network(self) -> bool:
        return bool(self.template["spec"].get("hostNetwork"))

    def template_metadata(self, kind: Literal["labels", "annotations"]) -> dict[str, str]:
        return dict((self.template.get("metadata") or {}).get(kind) or {})

    @property
    def trainer(self) -> Json:
        """The container that trains, which is the template's first."""
        container: Json = self.template["spec"]["containers"][0]
        return container
