"""What the operator reports. It is also all that the operator remembers across its own restarts."""

from datetime import datetime
from enum import Enum, StrEnum, auto
from typing import Literal, NamedTuple

from pydantic import Field

from elasticjob.api.model import Model
from elasticjob.api.spec import Spec
from elasticjob.api.terms import ConditionType, Reason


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

    AUTO = "Auto"  # it sees each round's true size, and is not known to train with a framework
    SAME_RUN = "SameRun"  # it sees the full size, and gives the run of that size on any number of nodes
    HELD = "Held"  # it trains only at the full size, in its framework's stock loop


class WorkerState(StrEnum):
    """How far a worker has come, in the order in which it gets there."""

    REQUESTED = "Requested"
    PENDING = "Pending"
    STARTING = "Starting"
    JOINED = "Joined"
    FINISHED = "Finished"


class Standing(Enum):
    """Where a worker stands in relation to the latest round. It follows from the worker's stored fields."""

    OUTSIDE = auto()  # it is starting, or is ready for a later round
    MEMBER = auto()  # it has a rank in that round
    LEAVING = auto()  # it is a member that trains on only until the next round is ready
    SET_ASIDE = auto()  # it was a member, and rejoins if its peers reach it again


class Wait(NamedTuple):
    """A time in which a job neither retries nor asks for a new pod. It follows from the status's stored fields."""

    reason: Reason  # BACKING_OFF or GANG_TIMEOUT
    until: datetime
    after: str | None = None  # what a back-off follows


class Condition(Model):
    """One fact about the job, with the reason for it."""

    type: str
    """Which condition it is, such as Running, Degraded, Succeeded or Failed."""

    status: Literal["True", "False"]
    """Whether the condition holds."""

    reason: str
    """Why, in one CamelCase word."""

    message: str
    """Why, for a person."""

    last_transition_time: datetime
    """When status last changed."""


class Departure(Model):
    """Why a member is about to leave."""

    verdict: str
    """What its round will end with: PodLost, ScaledDown, QuotaReclaimed or NodeSlow."""

    detail: str | None = None
    """More about the verdict."""


class Worker(Model):
    """One worker pod that the job has or has asked for."""

    name: str
    """The pod's name. No name is used twice."""

    state: WorkerState = WorkerState.REQUESTED
    """Requested, Pending (its pod exists), Starting (its container runs), Joined or Finished."""

    node_name: str | None = None
    """The machine that it runs on."""

    rank: int | None = None
    """Its node rank in the latest round, if it took part."""

    excused: bool | None = None
    """True if a crash of this pod will not count as a failure, because its round has already ended."""

    surplus: bool | None = None
    """Whether other jobs can take its place: its pod has the surplus priority class, or a Workload of its own."""

    workload: str | None = None
    """Under Kueue, the Workload whose quota it uses."""

    set_aside: str | None = None
    """Why rounds go on without it, while they do. It rejoins if its peers reach it again."""

    leaving: Departure | None = None
    """Set while it trains on until the next round is ready."""

    broken_links: int | None = None
    """How often it has been one end of a broken link. Of the two ends, the one with more is replaced."""

    has_trained: bool | None = None
    """Managed only. Set once it has been a member of a round that took a step."""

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
    """A time in which a round took no step, and seemed to do no other work."""

    time: datetime
    """When the last step before it was taken."""

    step: int
    """That step."""

    message: str
    """Who held the job up, and where."""

    seconds: float | None = None
    """How long it lasted, if it ended by itself."""


class Round(Model):
    """One stretch of training by one set of nodes."""

    round: int
    """The round's number."""

    nodes: int
    """How many nodes took part."""

    cause: str
    """Why it was formed: Started, or the verdict on the round before."""

    start_time: datetime
    """When it was formed."""

    end_time: datetime | None = None
    """When it ended."""

    verdict: str | None = None
    """Why it ended, such as NodeJoined or PodLost. Of the verdicts, only WorkerFailed counts against backoffLimit."""

    detail: str | None = None
    """More about the verdict, such as which pods could not reach which, or what failed."""

    preparation: int | None = None
    """Set if it was prepared while the round before trained. It is the number of that preparation."""

    gap_seconds: float = 0
    """From the end of the round before, or from resuming, to its start."""

    stall_seconds: float | None = None
    """Managed only. From the last step before this round to its first, or to its end if it took none."""

    steps_lost: int | None = None
    """Managed only. Steps that this round had to repeat. It is left out if the script's optimizer does not say."""

    lost_work_seconds: float | None = None
    """The time that those steps had taken."""

    first_step: int | None = None
    """Managed only. The step that it began at."""

    first_step_time: datetime | None = None
    """When it took its first step."""

    last_step: int | None = None
    """The step that it had reached when another round or a suspension followed."""

    last_step_time: datetime | None = None
    """When it took that step."""

    global_batch: int | None = None
    """Managed only. The samples that all ranks train on in a usual step, if they come from DataLoaders."""

    hung_seconds: float | None = None
    """The time in hangs that ended by themselves."""

    hangs: list[Hang] | None = None
    """Its latest three hangs."""

    @property
    def is_hung(self) -> bool:
        """Whether it has had no step since its latest hang began."""
        return any(hang.seconds is None for hang in self.hangs or ())

    def seconds_per_step(self, step: int, time: datetime) -> float | None:
        """The mean until it took that step at that time, without hangs. None if it has not taken two."""
        if self.first_step is None or self.first_step_time is None or step < self.first_step + 2:
            return None
        seconds = (time - self.first_step_time).total_seconds() - (self.hung_seconds or 0)
        return max(0.0, seconds) / (step - self.first_step - 1)


class NextRound(Model):
    """A planned change that is under way while the present round trains."""

    round: int
    """The number that the round will have."""

    cause: str
    """The verdict that the present round will get."""

    since: datetime
    """When this stage of the change began."""

    members: list[str] | None = None
    """Its pods in rank order. Unset while the job waits for a pod to replace one that is leaving."""

    preparation: int | None = None
    """Set with the members. A change that is overtaken by another is prepared anew, under the next number."""


class TimeSpent(Model):
    """A length of time, and the part of it without training."""

    active_seconds: float = 0
    """In rounds and in the gaps before them."""

    stall_seconds: float = 0
    """The part of that without training."""

    @property
    def goodput(self) -> float | None:
        """The share of the time that went to training."""
        return max(0.0, 1 - self.stall_seconds / self.active_seconds) if self.active_seconds > 0 else None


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
    """Its exit code; 128 plus the number of the signal, if one ended it."""

    time: datetime | None = None
    """When the failure was counted."""


class FailedStarts(Model):
    """New pods that were lost or failed before they could train. They do not count against backoffLimit."""

    count: int
    """How often that has happened in a row. The wait doubles each time."""

    last: Failure
    """The latest of them."""

    retry_time: datetime
    """When the job asks for such a pod again."""

    pods: int
    """How many pods the job keeps until then, unless it needs more to train."""


class Suspect(Model):
    """A rank that holds the job up."""

    rank: int
    """The global rank of the process."""

    pod_name: str
    """Its pod."""

    node_name: str | None = None
    """The machine that the pod runs on."""

    reason: str
    """Hung or Slow."""

    message: str
    """Where it hangs, or by how much it is slow and in what."""

    since: datetime
    """When it became a suspect."""


class SlowReplacement(Model):
    """A node that was replaced for being slow."""

    rank: int
    """The rank that was slow. If its next pod is slow too, the machine was not the cause."""

    time: datetime
    """When it was replaced."""


class RankPace(Model):
    """How one rank's usual step is spent. Each part is a median over about half a minute."""

    rank: int
    """The global rank of the process."""

    computing_seconds: float
    """Outside collectives and DataLoaders."""

    loading_seconds: float
    """In DataLoaders."""

    waiting_seconds: float
    """In collectives."""


class Progress(Model):
    """How far training has come."""

    step: int
    """In a job that resizes in place, the committed step. Else the count of rank 0's optimizer, or of its calls."""

    total: int | None = None
    """Only for jobs that resize in place. The number of steps that the training has."""

    time: datetime
    """When that step was reported."""

    steps_per_second: float | None = None
    """The recent pace, without the stalls between rounds. It is 0 once steps have stopped."""

    ranks: list[RankPace] | None = None
    """The paces of up to 64 ranks. Of more, the slowest half and the fastest half are given."""


class Saved(Model):
    """What is known of the checkpoints of a script that is restarted in each round."""

    round: int
    """The latest round in which the script was seen to save."""

    paths: list[str] | None = None
    """The first few files or folders that it saved to. It may have renamed or removed them since."""

    first_weights: list[str] | None = None
    """Digests of its weights before they were trained, by which a start that has not resumed is recognised."""


class Rendezvous(Model):
    """The job's current etcd."""

    pod_name: str
    """The job's etcd pod."""

    revision: str
    """A hash of the fields that can't change under running pods."""

    created: bool = False
    """Whether the pod has been seen."""

    reached: bool = False
    """Whether the operator has read from it."""

    round: int | None = None
    """Torchrun only. The number that etcd has for the latest round."""


class Queue(Model):
    """The job's place in a queue of Kueue's."""

    name: str
    """The LocalQueue."""

    workload: str
    """The Workload for the job's minimum and its etcd. Each further pod has one of its own."""

    nodes: int
    """How many worker pods that Workload is for."""

    revision: str
    """A hash of what that Workload was made from."""

    admitted: bool = False
    """Whether the job may run."""


class Status(Model):
    """The job as the operator last saw it."""

    conditions: list[Condition] = Field(default_factory=list)
    """The job's conditions."""

    observed_generation: int | None = None
    """The generation of the spec that this status answers."""

    state: State = State.PENDING
    """The conditions in one word."""

    replicas: int = 0
    """Worker pods that the job has or has asked for, without its spares and those that are leaving."""

    selector: str | None = None
    """The label selector of the worker pods."""

    nodes: int = 0
    """Nodes that are training now."""

    round: int = 0
    """The latest round. A round is one set of nodes training together; the first is 1."""

    next_round: NextRound | None = None
    """Managed only. The round that is being prepared, if one is."""

    preparations: int | None = None
    """How many preparations have been begun."""

    failures: int = 0
    """Failures counted against backoffLimit."""

    evictions: int = 0
    """Nodes evicted because their heartbeats stopped."""

    last_failure: Failure | None = None
    """The latest failure that was counted."""

    failed_starts: FailedStarts | None = None
    """Set from a new pod's failure to start until the job has all the pods that it wants."""

    progress: Progress | None = None
    """Managed only. Written at most every 10 seconds, and when a round ends."""

    suspects: list[Suspect] | None = None
    """Managed only. Up to eight ranks that are hung, and eight that are slow."""

    stalled_since: datetime | None = None
    """Managed only. The last step before a hang or a change of round, until the next step."""

    slow_replacements: list[SlowReplacement] | None = None
    """The latest nodes that slowNodes: Replace has moved."""

    history: list[Round] = Field(default_factory=list)
    """The latest 20 rounds, oldest first."""

    earlier_rounds: TimeSpent | None = None
    """The time that history does not hold: older rounds, and gaps that a suspension ended."""

    before_first_step: TimeSpent | None = None
    """Managed only. The part of all rounds' time that passed before the job's first step. Goodput leaves it out."""

    start_time: datetime | None = None
    """When the job first started."""

    completion_time: datetime | None = None
    """When the job succeeded or failed."""

    workers: list[Worker] = Field(default_factory=list)
    """The job's workers. Any other worker pod is on its way out, or kept for its log."""

    pods_named: int = 0
    """How many worker names have been given out."""

    rendezvous: Rendezvous | None = None
    """The job's etcd."""

    rendezvous_count: int = 0
    """How many etcd pods the job has had."""

    queue: Queue | None = None
    """Set while Kueue decides whether the job runs."""

    times_queued: int | None = None
    """How many Workloads have been named for the job's minimum."""

    pod_group: str | None = None
    """The scheduler whose PodGroup the job has or has asked for."""

    retry_time: datetime | None = None
    """The end of the current back-off."""

    retry_reason: str | None = None
    """What that back-off follows."""

    short_since: datetime | None = None
    """With gangTimeoutSeconds: since when the job has held only part of its minimum."""

    nodes_freed: bool | None = None
    """Set during the pause that follows a gang timeout."""

    healthy_seconds: int = 0
    """Training time since the last failure, without that of the latest round."""

    avoided_nodes: list[str] = Field(default_factory=list)
    """Machines that went silent. New pods go elsewhere if they can."""

    faulty_nodes: list[str] = Field(default_factory=list)
    """Machines with two failures in a row. No pod goes there until failures are reset or the job needs them."""

    agent_image: str | None = None
    """Managed only. The image from which the job's pods get their agent. A suspension clears it."""

    framework: str | None = None
    """Managed only. What runs the script's training loop: transformers, lightning or pytorch_lightning."""

    resized_by: str | None = None
    """Managed only. How the script is seen to go through a change: InPlace, or Restart, as a framework's FSDP does."""

    full_nodes: int | None = None
    """The job's largest size when it first trained. A Trainer or Lightning job is the run of that size."""

    resize_mode: str | None = None
    """Auto until the script is seen to use Trainer or Lightning, and then SameRun or Held. Unset under Restart."""

    saved: Saved | None = None
    """Managed only. Set once the script has saved its trained weights. From then on it is given spec.resumeArgs."""

    furthest_step: int | None = None
    """Managed only. The highest step of the rounds before the latest. Only later steps count as healthy."""

    @property
    def waits_for_full_size(self) -> bool:
        """Whether the script has to load once on all its nodes before it can be resized."""
        resizable = self.condition(ConditionType.RESIZABLE)
        return resizable is not None and resizable.reason == Reason.LOADS_AT_FULL_SIZE

    def narrow(self, spec: Spec) -> Spec:
        """Returns the spec with only the sizes at which this job's script is exact.

        A held job asks for its full size whatever `replicas` says, since fewer nodes would only stand idle.
        """
        full = self.full_nodes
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
        """The latest round, unless it has had its verdict."""
        return self.history[-1] if self.history and self.history[-1].verdict is None else None

    @property
    def is_hung(self) -> bool:
        progressing = self.condition(ConditionType.PROGRESSING)
        return progressing is not None and progressing.status == "False"

    @property
    def steps_per_second(self) -> float | None:
        """The pace as it is now. The recorded one is kept through a change of round."""
        if self.progress is None:
            return None
        return self.progress.steps_per_second if self.state is State.RUNNING and not self.stalled_since else 0

    @property
    def round_has_stepped(self) -> bool:
        """Whether the latest round has taken a step. The first release did not record a round's first."""
        if not (self.history and self.progress):
            return False
        latest = self.history[-1]
        return bool(latest.first_step_time) or (latest.first_step is None and self.progress.time > latest.start_time)

    @property
    def wait(self) -> Wait | None:
        """The wait that the job is in, if any."""
        reason = Reason.GANG_TIMEOUT if self.nodes_freed else Reason.BACKING_OFF
        return Wait(reason, self.retry_time, self.retry_reason) if self.retry_time else None

    def set_wait(self, wait: Wait | None) -> None:
        """Stores that wait, or that there is none."""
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
