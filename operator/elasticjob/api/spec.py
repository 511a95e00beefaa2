"""Defines the job's spec. Validation rules that involve several fields are in `validation`."""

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
    """In matches the exit codes in values. NotIn matches all other exit codes."""

    values: list[Annotated[int, Field(ge=1, le=255)]] = Field(min_length=1, max_length=255)
    """The exit codes to compare with. A process that was killed by a signal has 128 plus the signal's number."""


class FailureRule(StrictModel):
    """What to do about a failure with certain exit codes."""

    action: Literal["FailJob", "Count", "Ignore"]
    """FailJob fails the job at once. Count counts the failure against backoffLimit. Ignore retries without counting."""

    on_exit_codes: ExitCodes
    """The exit codes that the rule applies to. It checks the process or container that failed first."""


class FailurePolicy(StrictModel):
    """Which failures count, and how many the job may have."""

    backoff_limit: int = Field(6, ge=0, le=MAX_BACKOFF_LIMIT)
    """How many failures the whole job retries before it fails. A lost or preempted node does not count as a failure."""

    reset_after_seconds: int = Field(3600, ge=1, le=YEAR)
    """The count of failures goes back to zero after this many seconds of training without a failure."""

    join_timeout_seconds: int = Field(600, ge=1, le=DAY)
    """How many seconds a worker's container may run without joining the rendezvous before its pod counts as failed."""

    rules: list[FailureRule] | None = Field(None, max_length=20)
    """Managed only. Rules that handle failures by exit code.

    The first rule that matches applies. If none matches, the failure is counted.
    """

    progress_timeout_seconds: int | None = Field(None, ge=1, le=YEAR)
    """Managed only. How many seconds the job may go without an optimizer step.

    After that, every process logs its stack and the round fails.
    """

    slow_nodes: Literal["Report", "Replace"] | None = None
    """Managed only. What to do about a node that stays slower than the others.

    Report, the default, only reports it. Replace also replaces its pod, if the job can train without it.
    """

    on_not_finite: Literal["Fail", "SkipStep"] | None = None
    """Managed only. What a job that resizes in place does about a batch whose gradients are NaN or infinite.

    Fail, the default, ends the job with NotFinite. SkipStep leaves that step's update out, up to 10 times in a row.
    """


class Scheduling(StrictModel):
    """How the job shares the cluster with others."""

    surplus_priority_class_name: str | None = Field(None, max_length=253, pattern="^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")
    """The PriorityClass for the pods above the job's minimum size, so that other jobs can preempt them.

    The Helm chart provides the class elasticjob-surplus.
    """

    gang_timeout_seconds: int | None = Field(None, ge=1, le=DAY)
    """If only part of the job's minimum is scheduled for this many seconds, it frees those nodes and retries later."""

    pod_group: GangScheduler | None = None
    """The gang scheduler to create a PodGroup for. It schedules the job's minimum size all together or not at all."""


class Spec(StrictModel):
    """The job that is wanted."""

    min_nodes: NodeCount
    """The fewest nodes to train on. Training waits while fewer have joined. A node is one worker pod."""

    max_nodes: NodeCount
    """The most nodes that the job may use."""

    template: Json
    """The template of the worker pods. Its first container runs the training. restartPolicy is always set to Never."""

    replicas: NodeCount | None = None
    """How many nodes the job asks for now. Defaults to maxNodes. `kubectl scale` sets it, and an HPA needs it set."""

    spares: int | None = Field(None, ge=0, le=MAX_SPARES)
    """Managed only. How many extra pods wait, with the script loaded, to take the place of a lost node."""

    procs_per_node: int | None = Field(None, ge=1, le=1024)
    """The training processes per node. Defaults to the command's --nproc-per-node, or else one per device, or 1."""

    allowed_nodes: list[NodeCount] | None = Field(None, min_length=1, max_length=MAX_NODES)
    """Managed only. The numbers of nodes that the job may train on. Pods beyond such a number wait as spares."""

    launcher: Launcher = Launcher.MANAGED
    """What starts the training processes in each pod.

    Managed injects this project's agent, and needs only PyTorch in the image. Torchrun uses PyTorch's own torchrun, and
    needs python-etcd too.
    """

    resize_policy: ResizePolicy | None = None
    """What happens to a Hugging Face Trainer or Lightning script when the number of nodes changes.

    Auto, the default, keeps the script running and gives the same run at any size. If that is not possible, the job
    trains only at its full size. InPlace fails the job instead, and also if the script uses neither framework nor the
    elasticjob library. Restart restarts the script at each change. Auto and InPlace need the Managed launcher.
    """

    resume_args: list[Annotated[str, Field(max_length=2000, pattern=r"^[^\x00]*$")]] | None = Field(None, max_length=64)
    """Managed only. Arguments that make the script resume from a checkpoint, such as --resume.

    They are appended as typed to the script's arguments, at every start after it has saved a checkpoint. There may be
    64, of up to 2,000 characters each.
    """

    checkpoint_url: str | None = Field(None, max_length=500, pattern=r"^[A-Za-z][A-Za-z0-9+._-]*://[^\x00]+$")
    """Managed only. An fsspec URL for the job's checkpoints, such as s3://bucket/run. The image needs its driver.

    A Trainer or Lightning job uploads its checkpoints there, and its output folder once it has succeeded, so that it
    needs no shared volume. It is also the default for the library's checkpoint_dir.
    """

    warm_start: bool | None = None
    """Managed only. Whether to fork the training processes from one that has imported torch. Defaults to true."""

    node_check: bool | None = None
    """Managed only. Whether to check each new node's devices before it joins. Defaults to true."""

    checkpoint_grace_seconds: int | None = Field(None, ge=0, le=DAY)
    """Managed only. How many seconds the script has between SIGTERM and SIGKILL in a planned change. Defaults to 90.

    It is also the default for the pods' terminationGracePeriodSeconds.
    """

    scale_up_delay_seconds: int | None = Field(None, ge=0, le=DAY)
    """Managed only. The least number of seconds from the start of a round until the job grows again. Defaults to 0."""

    heartbeat_timeout_seconds: int = Field(10, ge=3, le=3600)
    """A node that sends no heartbeat for this many seconds is evicted, and the others go on without it."""

    suspend: bool = False
    """If true, all of the job's pods are removed. The job keeps its counters, and resumes when this is set to false."""

    active_deadline_seconds: int | None = Field(None, ge=1, le=YEAR)
    """The job fails if it is still active this many seconds after it started or last resumed."""

    ttl_seconds_after_finished: int | None = Field(None, ge=0, le=YEAR)
    """The job is deleted, with its pods and their logs, this many seconds after it succeeds or fails."""

    failure_policy: FailurePolicy = Field(default_factory=FailurePolicy)
    """Which failures count, and how many the job may have."""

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
        """Returns how many nodes would train if `available` were ready, or 0 if those are too few."""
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
