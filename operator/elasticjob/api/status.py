"""Defines the job's status, which is also the only state that the operator keeps across its own restarts."""

from datetime import datetime
from enum import Enum, StrEnum, auto
from typing import Literal, NamedTuple

from pydantic import Field

from elasticjob.api.model import Model
from elasticjob.api.spec import Spec
from elasticjob.api.terms import ConditionType, Reason

UNSEEN = {"observedGeneration": -1}  # the CRD's default, because Flux takes a job with no status for ready


class State(StrEnum):
    """A job's conditions in one word."""

    QUEUED = "Queued"
    PENDING = "Pending"
    RUNNING = "Running"
    RECOVERING = "Recovering"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


class ResizeMode(StrEnum):
    """How a job's script is run. A job only moves down this list."""

    AUTO = "Auto"  # it sees each round's real world size, and is not known to use Trainer or Lightning
    SAME_RUN = "SameRun"  # it sees the full world size, and gives that size's run on any number of nodes
    HELD = "Held"  # it trains only at the full size, in its framework's unmodified loop


class WorkerState(StrEnum):
    """The stages of a worker's life, in order."""

    REQUESTED = "Requested"
    PENDING = "Pending"
    STARTING = "Starting"
    JOINED = "Joined"
    FINISHED = "Finished"


class Standing(Enum):
    """A worker's relation to the latest round. It is derived from the worker's fields, and not stored."""

    OUTSIDE = auto()  # it is starting, or is ready for a later round
    MEMBER = auto()  # it has a rank in that round
    LEAVING = auto()  # it is a member that trains on only until the next round is ready
    SET_ASIDE = auto()  # it was a member, and rejoins if its peers can reach it again


class Wait(NamedTuple):
    """A pause in which a job neither retries nor creates pods. It is derived from fields of the status."""

    reason: Reason  # BACKING_OFF or GANG_TIMEOUT
    until: datetime
    after: str | None = None  # the cause of a back-off, as the words that follow "Retrying after"


class Condition(Model):
    """One fact about the job, with the reason for it."""

    type: str
    """The condition's type, such as Running, Degraded, Succeeded or Failed."""

    status: Literal["True", "False"]
    """Whether the condition holds."""

    reason: str
    """The reason for the status, as one CamelCase word."""

    message: str
    """A human-readable explanation of the status."""

    last_transition_time: datetime
    """When status last changed."""


class Departure(Model):
    """Why a member is about to leave."""

    verdict: str
    """The verdict that the round will get when the pod leaves, such as PodLost, ScaledDown or NodeSlow."""

    detail: str | None = None
    """A human-readable explanation of the verdict."""


class Worker(Model):
    """One worker pod that the job has or has asked for."""

    name: str
    """The pod's name. No name is used twice."""

    state: WorkerState = WorkerState.REQUESTED
    """One of Requested, Pending (its pod exists), Starting (its container runs), Joined or Finished."""

    node_name: str | None = None
    """The machine that it runs on."""

    rank: int | None = None
    """Its node rank in the latest round, if it took part."""

    excused: bool | None = None
    """True if a crash of this pod will not count as a failure, because its round has already ended."""

    surplus: bool | None = None
    """True if other jobs can preempt the pod, because it has the surplus priority class or its own Kueue Workload."""

    workload: str | None = None
    """The Kueue Workload whose quota the pod uses, if the job is in a queue."""

    set_aside: str | None = None
    """Why the pod is left out of rounds for now. It rejoins if the other pods can reach it again."""

    leaving: Departure | None = None
    """Why the pod is about to leave. It keeps training until the next round is ready."""

    broken_links: int | None = None
    """How often this pod and another could not reach each other. Of two such pods, the one with more is replaced."""

    check_waived: bool | None = None
    """True if the pod may train although it has failed its node check, since the job has found no better machine."""

    has_trained: bool | None = None
    """Managed only. True once the pod has been a member of a round that took a step."""

    @property
    def joined(self) -> bool:
        """Whether its agent has registered."""
        return self.state in (WorkerState.JOINED, WorkerState.FINISHED)

    @property
    def is_member(self) -> bool:
        """Whether it has a rank in the latest round, also if it is leaving."""
        return self.rank is not None

    @property
    def standing(self) -> Standing:
        if self.set_aside:
            return Standing.SET_ASIDE
        if not self.is_member:
            return Standing.OUTSIDE
        return Standing.LEAVING if self.leaving else Standing.MEMBER


class Hang(Model):
    """A period in which a round took no step, and seemed to do no other work."""

    time: datetime
    """When the last step before the hang was taken."""

    step: int
    """The number of the last step before the hang."""

    message: str
    """Which rank held the job up, and where in the code."""

    seconds: float | None = None
    """How many seconds the hang lasted, if it ended by itself."""


class Round(Model):
    """One stretch of training by one set of nodes."""

    round: int
    """The round's number."""

    nodes: int
    """How many nodes took part."""

    cause: str
    """Why the round began: Started for the first, and otherwise the previous round's verdict."""

    start_time: datetime
    """When the round began."""

    end_time: datetime | None = None
    """When the round ended."""

    verdict: str | None = None
    """Why the round ended, such as NodeJoined or PodLost. Only WorkerFailed counts against backoffLimit."""

    detail: str | None = None
    """An explanation of the verdict, such as which pods could not reach each other, or what failed."""

    notice: str | None = None
    """Managed only. Why the round did not resume from the job's own newest checkpoint."""

    preparation: int | None = None
    """The number of the attempt that prepared this round, if it was prepared while the previous round trained."""

    gap_seconds: float = 0
    """The seconds from the end of the previous round, or from when the job resumed, to the start of this round."""

    stall_seconds: float | None = None
    """Managed only. The seconds from the last step before this round to its first step, or its end if it took none."""

    steps_lost: int | None = None
    """Managed only. How many steps this round had to repeat. Unset if the script's optimizer does not show that."""

    lost_work_seconds: float | None = None
    """How many seconds the repeated steps had taken the first time."""

    first_step: int | None = None
    """Managed only. The step that the round began at."""

    first_step_time: datetime | None = None
    """When the round took its first step."""

    last_step: int | None = None
    """The last step that the round reached. It is set when another round or a suspension follows."""

    last_step_time: datetime | None = None
    """When the round took its last step."""

    global_batch: int | None = None
    """Managed only. The samples per typical step, summed over all ranks. Set only if they come from DataLoaders."""

    hung_seconds: float | None = None
    """The total seconds of the round's hangs that ended by themselves."""

    hangs: list[Hang] | None = None
    """The round's latest three hangs."""

    @property
    def is_hung(self) -> bool:
        """Whether it has had no step since its latest hang began."""
        return any(hang.seconds is None for hang in self.hangs or ())

    def seconds_per_step(self, step: int, time: datetime) -> float | None:
        """Returns the mean step time up to `step`, taken at `time`, without hangs. Returns None before two steps."""
        if self.first_step is None or self.first_step_time is None or step < self.first_step + 2:
            return None
        seconds = (time - self.first_step_time).total_seconds() - (self.hung_seconds or 0)
        return max(0.0, seconds) / (step - self.first_step - 1)


class NextRound(Model):
    """A planned change of nodes that is under way while the current round trains."""

    round: int
    """The number that the round will have."""

    cause: str
    """Why the change is made. This will be the current round's verdict."""

    since: datetime
    """When this stage of the change began."""

    members: list[str] | None = None
    """The next round's pods, in rank order. Unset while the job waits for a pod to replace one that is leaving."""

    preparation: int | None = None
    """The number of this attempt to prepare a round. It is set with members, and goes up if they change."""


class TimeSpent(Model):
    """A length of time, and the part of it without training."""

    active_seconds: float = 0
    """The seconds spent in rounds and in the gaps before them."""

    stall_seconds: float = 0
    """The part of activeSeconds in which the job did not train."""

    node_seconds: float | None = None
    """The same time as activeSeconds, once for each node of its round. Release 0.1 has not counted it."""

    @property
    def goodput(self) -> float | None:
        """The share of the time that went to training."""
        return max(0.0, 1 - self.stall_seconds / self.active_seconds) if self.active_seconds > 0 else None


class Efficiency(Model):
    """What is needed to tell how well a job has used its nodes."""

    first_step: int
    """The step that the job began at."""

    nodes: int | None = None
    """The largest size at which a step has been timed."""

    seconds_per_step: float | None = None
    """The mean time of a step in the longest round of that size."""

    steps: int | None = None
    """How many steps that round has had."""

    share_of_node_time: float | None = None
    """The share of the job's node time, up to its latest step, that its kept steps would need at the full size."""

    share_of_full_pace: float | None = None
    """The kept steps, as a share of those that the full size would have taken in that time."""


class Failure(Model):
    """A failure, and where it began."""

    message: str
    """What went wrong, with the end of the traceback or log."""

    pod_name: str | None = None
    """The pod that failed first. It is kept, so that its log can be read."""

    node_name: str | None = None
    """The machine that the pod ran on."""

    rank: int | None = None
    """The global rank of the process that failed first."""

    exit_code: int | None = None
    """That process's exit code. If a signal killed it, this is 128 plus the signal's number."""

    time: datetime | None = None
    """When the failure was counted."""


class FailedStarts(Model):
    """New pods that were lost or failed before they could train. They do not count against backoffLimit."""

    count: int
    """How many starts have failed in a row. The wait before the next attempt doubles each time."""

    last: Failure
    """The latest failed start."""

    retry_time: datetime
    """When the job next tries to replace the pod that failed."""

    pods: int
    """How many pods the job keeps until retryTime, unless it needs more to train."""


class Suspect(Model):
    """A rank that holds the job up."""

    rank: int
    """The global rank of the process."""

    pod_name: str
    """The pod that the rank runs in."""

    node_name: str | None = None
    """The machine that the pod runs on."""

    reason: str
    """Why the rank is a suspect: Hung or Slow."""

    message: str
    """Where the rank hangs, or how much slower it is and in which part of a step."""

    since: datetime
    """When it became a suspect."""


class SlowReplacement(Model):
    """A node that was replaced for being slow."""

    rank: int
    """The rank that was slow. If its next pod is slow too, the machine was not the cause."""

    time: datetime
    """When it was replaced."""


class NotFiniteStep(Model):
    """A step whose gradients were NaN or infinite. It has been undone, and is repeated to find the cause."""

    step: int
    """The step's number."""

    node_name: str | None = None
    """The machine that those gradients came from, once that is known. Another then tries its batch."""

    rank: int | None = None
    """The global rank that they came from."""

    nodes: int | None = None
    """How many nodes the job had then."""


class SkippedSteps(Model):
    """The steps whose updates were left out, because failurePolicy.onNotFinite is SkipStep."""

    count: int
    """How many steps were skipped."""

    latest: list[int]
    """The latest 16 of them, in order."""


class Drift(Model):
    """A rank whose weights had drifted from the majority's. It has taken their state."""

    node_name: str
    """Its machine, which is now a suspect. The job leaves it if that happens again."""

    rank: int
    """The global rank."""

    step: int
    """The step at which the difference was found."""

    time: datetime
    """When that was."""


class NodeFault(Model):
    """A machine that the job has proved to give wrong numbers."""

    node_name: str
    """The machine."""

    time: datetime
    """When that was proved. Other jobs avoid the machine for a day."""

    message: str
    """What the machine has done."""


class RankPace(Model):
    """Where one rank spends the time of a typical step. Each figure is a median over about half a minute."""

    rank: int
    """The global rank of the process."""

    computing_seconds: float
    """The seconds per step spent outside collectives and DataLoaders."""

    loading_seconds: float
    """The seconds per step spent in DataLoaders."""

    waiting_seconds: float
    """The seconds per step spent in collectives."""


class LossHistory(Model):
    """The loss at up to 64 steps, which are spread over the whole job."""

    steps: list[int]
    """The steps, in order."""

    losses: list[float]
    """The loss at each."""


class Progress(Model):
    """How far training has come."""

    step: int
    """The latest step. In a job that resizes in place, this is the last committed step.

    Otherwise it is the step count of rank 0's optimizer, or else the number of calls to that optimizer.
    """

    total: int | None = None
    """The total number of steps to train. Set only for jobs that resize in place."""

    time: datetime
    """When the latest step was reported."""

    steps_per_second: float | None = None
    """The recent training speed, without the stalls between rounds. It is 0 once steps have stopped."""

    loss: float | None = None
    """The sum of what rank 0 passes to backward() in a step, as a mean over about a second."""

    loss_history: LossHistory | None = None
    """The loss so far."""

    ranks: list[RankPace] | None = None
    """The step times of up to 64 ranks. A larger job lists its 32 slowest and its 32 fastest ranks."""


class Saved(Model):
    """What is known of the checkpoints of a script that is restarted in each round."""

    round: int
    """The latest round in which the script was seen to save."""

    paths: list[str] | None = None
    """The first few files or folders that it saved to. It may have renamed or removed them since."""

    first_weights: list[str] | None = None
    """Digests of the script's untrained weights. They are used to detect a restart that did not load a checkpoint."""


class Checkpoint(Model):
    """The newest whole checkpoint of a script that uses the library, Trainer or Lightning."""

    path: str
    """Its path in the pods, or its URL."""

    step: int
    """The step that it was saved at."""

    time: datetime
    """When it was saved."""

    round: int
    """The round that saved it, or that last resumed from it."""

    folder: str | None = None
    """The output folder in which a framework's job looks for its checkpoints, even if its script names another."""


class Rendezvous(Model):
    """The job's current etcd."""

    pod_name: str
    """The name of the job's etcd pod."""

    revision: str
    """A hash of the spec's fields that can't change while pods are running."""

    created: bool = False
    """Whether the operator has seen the etcd pod."""

    reached: bool = False
    """Whether the operator has read from this etcd."""

    round: int | None = None
    """Torchrun only. torchrun's own number for the latest round, as stored in etcd."""


class Queue(Model):
    """The job's place in a Kueue queue."""

    name: str
    """The name of the LocalQueue."""

    workload: str
    """The Workload that requests quota for the job's minimum size and its etcd. Each further pod has its own."""

    nodes: int
    """How many worker pods that Workload is for."""

    revision: str
    """A hash of the spec's fields and the labels that the Workload was built from."""

    admitted: bool = False
    """Whether Kueue has admitted that Workload, so that the job may run."""


class Status(Model):
    """The job as the operator last saw it."""

    conditions: list[Condition] = Field(default_factory=list)
    """The job's conditions."""

    observed_generation: int | None = None
    """The generation of the spec that this status is based on."""

    state: State = State.PENDING
    """A one-word summary of the conditions."""

    replicas: int = 0
    """How many worker pods the job has or has requested, without spares and pods that are leaving."""

    default_replicas: int | None = None
    """The value that the operator has given spec.replicas for a PodDisruptionBudget. It then follows maxNodes."""

    selector: str | None = None
    """The label selector of the worker pods."""

    nodes: int = 0
    """How many nodes are training now."""

    round: int = 0
    """The number of the latest round, counted from 1. A round is a stretch of training by one set of nodes."""

    next_round: NextRound | None = None
    """Managed only. The round that is being prepared, if one is."""

    preparations: int | None = None
    """How many attempts the job has made to prepare a round while another trained."""

    failures: int = 0
    """How many failures count against backoffLimit."""

    evictions: int = 0
    """How many nodes were evicted because their heartbeats stopped."""

    last_failure: Failure | None = None
    """The latest failure that was counted."""

    failed_starts: FailedStarts | None = None
    """New pods that failed before they could train. It is cleared once the job has all the pods that it wants."""

    progress: Progress | None = None
    """Managed only. How far training has come. It is updated at most every 10 seconds, and when a round ends."""

    suspects: list[Suspect] | None = None
    """Managed only. The ranks that hold the job up: at most eight that are hung, and eight that are slow."""

    stalled_since: datetime | None = None
    """Managed only. When the last step was taken, if a hang or a change of round has stalled the job since."""

    slow_replacements: list[SlowReplacement] | None = None
    """The latest nodes that were replaced because failurePolicy.slowNodes is Replace."""

    history: list[Round] = Field(default_factory=list)
    """The latest 20 rounds, oldest first."""

    earlier_rounds: TimeSpent | None = None
    """The total time that history does not cover: older rounds, and waits for a round that a suspension ended."""

    before_first_step: TimeSpent | None = None
    """Managed only. The time spent in and between rounds before the job's first step. Goodput leaves it out."""

    start_time: datetime | None = None
    """When the job first started."""

    completion_time: datetime | None = None
    """When the job succeeded or failed."""

    workers: list[Worker] = Field(default_factory=list)
    """The job's workers. A worker pod that is not listed is being deleted, or is kept for its log."""

    pods_named: int = 0
    """How many worker pod names have been used. The next pod's name ends in this number."""

    rendezvous: Rendezvous | None = None
    """The etcd server through which the job's workers find each other."""

    rendezvous_count: int = 0
    """How many etcd pods the job has had."""

    queue: Queue | None = None
    """The job's place in a Kueue queue. Set only while Kueue decides whether the job runs."""

    times_queued: int | None = None
    """How many times the job has queued a new Workload for its minimum size."""

    pod_group: str | None = None
    """The gang scheduler for which the job has a PodGroup, or has requested one."""

    retry_time: datetime | None = None
    """When the current back-off ends."""

    retry_reason: str | None = None
    """What caused the current back-off."""

    short_since: datetime | None = None
    """Since when only part of the job's minimum size has been scheduled. Set only with gangTimeoutSeconds."""

    nodes_freed: bool | None = None
    """True while the job pauses after it has freed its nodes because of gangTimeoutSeconds."""

    healthy_seconds: int = 0
    """The seconds of training since the last failure, without the latest round. See resetAfterSeconds."""

    avoided_nodes: list[str] = Field(default_factory=list)
    """Machines that new pods avoid if they can, such as those that went silent or could not start a pod."""

    faulty_nodes: list[str] = Field(default_factory=list)
    """Machines that caused two failures in a row, or gave wrong numbers. No pod goes there unless the job needs it."""

    node_faults: list[NodeFault] | None = None
    """The latest machines that the job has proved to give wrong numbers."""

    drifts: list[Drift] | None = None
    """The latest ranks whose weights had drifted from the majority's."""

    failed_checks: list[str] | None = None
    """The machines on which a new node has failed its check, since the job last had all its nodes."""

    not_finite: NotFiniteStep | None = None
    """The step whose gradients were NaN or infinite, while the job looks for the cause."""

    skipped_steps: SkippedSteps | None = None
    """The steps that were skipped because their gradients were NaN or infinite."""

    agent_image: str | None = None
    """Managed only. The image from which the job's pods get their agent. A suspension clears it."""

    framework: str | None = None
    """Managed only. The framework that runs the training loop: transformers, lightning or pytorch_lightning."""

    accumulation: int | None = None
    """The micro-batches that each rank has in a step. Set only for a Trainer or Lightning job that resizes in place."""

    efficiency: Efficiency | None = None
    """How well the job has used its nodes. Set only if a step is known to be the same work at any size."""

    resized_by: str | None = None
    """Managed only. How the script is observed to go through a change of nodes.

    InPlace means that it keeps running. Restart means that it is restarted, as with a framework's FSDP.
    """

    full_nodes: int | None = None
    """The job's full size: the most nodes that it was allowed when it first trained.

    A Trainer or Lightning job gives the run of this size on any number of nodes.
    """

    resize_mode: str | None = None
    """How the script is run. Unset if resizePolicy is Restart.

    It is Auto until the script is seen to use Trainer or Lightning. Then it is SameRun if the script gives the same run
    at any size, or Held if it trains only at fullNodes.
    """

    saved: Saved | None = None
    """Managed only. Set once the script has saved its trained weights. From then on it is started with resumeArgs."""

    checkpoint: Checkpoint | None = None
    """Managed only. The newest whole checkpoint that the job knows of."""

    furthest_step: int | None = None
    """Managed only. The highest step reached before the latest round. Only later steps count for resetAfterSeconds."""

    @property
    def waits_for_full_size(self) -> bool:
        """Whether the script has to load once on all its nodes before it can be resized."""
        resizable = self.condition(ConditionType.RESIZABLE)
        return resizable is not None and resizable.reason == Reason.LOADS_AT_FULL_SIZE

    def follows_max_nodes(self, spec: Spec) -> bool:
        """Whether the spec's `replicas` is the operator's own. It is recorded here just after each later write."""
        return self.default_replicas is not None and spec.replicas in (self.default_replicas, spec.max_nodes)

    def narrow(self, spec: Spec) -> Spec:
        """Returns the spec, limited to the sizes at which this job's script gives the same run.

        A held job asks for its full size whatever `replicas` says, since fewer nodes would only stand idle.
        """
        full = self.full_nodes
        spec = spec.model_copy(update={"replicas": None}) if self.follows_max_nodes(spec) else spec
        if full is None or self.resize_mode not in (ResizeMode.SAME_RUN, ResizeMode.HELD):
            return spec
        most = min(spec.max_nodes, full)
        if self.resize_mode == ResizeMode.HELD or self.waits_for_full_size:
            sizes = {"min_nodes": full, "replicas": None, "allowed_nodes": None}
            return spec.model_copy(update=sizes | {"max_nodes": most})
        if most == spec.max_nodes:
            return spec
        allowed = [size for size in spec.allowed_nodes or () if size <= most] or None
        sizes = {"min_nodes": min(spec.min_nodes, most), "replicas": min(spec.wanted_nodes, most)}
        return spec.model_copy(update=sizes | {"max_nodes": most, "allowed_nodes": allowed})

    def condition(self, kind: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == kind), None)

    @property
    def open_round(self) -> Round | None:
        """The latest round, or None if it has ended."""
        return self.history[-1] if self.history and self.history[-1].verdict is None else None

    @property
    def is_hung(self) -> bool:
        progressing = self.condition(ConditionType.PROGRESSING)
        return progressing is not None and progressing.status == "False"

    @property
    def steps_per_second(self) -> float | None:
        """The current training speed. It is 0 during a stall, although `progress` keeps the earlier figure."""
        if self.progress is None:
            return None
        return self.progress.steps_per_second if self.state is State.RUNNING and not self.stalled_since else 0

    @property
    def round_has_stepped(self) -> bool:
        """Whether the latest round has taken a step. A status from the first release has no `first_step_time`."""
        if not (self.history and self.progress):
            return False
        latest = self.history[-1]
        return bool(latest.first_step_time) or (latest.first_step is None and self.progress.time > latest.start_time)

    @property
    def wait(self) -> Wait | None:
        """The job's current back-off or gang-timeout pause, if any."""
        reason = Reason.GANG_TIMEOUT if self.nodes_freed else Reason.BACKING_OFF
        return Wait(reason, self.retry_time, self.retry_reason) if self.retry_time else None

    def set_wait(self, wait: Wait | None) -> None:
        """Stores the wait in the status's fields, or clears them if it is None."""
        self.retry_time, self.retry_reason = (wait.until, wait.after) if wait else (None, None)
        self.nodes_freed = True if wait and wait.reason is Reason.GANG_TIMEOUT else None

    @property
    def is_queued(self) -> bool:
        """Whether it waits for Kueue to admit its minimum."""
        return self.queue is not None and not self.queue.admitted

    @property
    def staying_workers(self) -> list[Worker]:
        return [worker for worker in self.workers if not worker.leaving]

    @property
    def ranked_workers(self) -> list[Worker]:
        """The workers that are members of the latest round, in rank order."""
        ranked = [worker for worker in self.workers if worker.rank is not None]
        return sorted(ranked, key=lambda worker: worker.rank or 0)
