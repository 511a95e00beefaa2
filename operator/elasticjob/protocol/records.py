"""Defines the records that the operator and the agents share in etcd, and their keys.

A running job keeps its agent while the operator is upgraded. So unknown fields are ignored, and each agent names the
protocol that it speaks. Raise `PROTOCOL` with any change after which the operator must not resize an older agent's job.
"""

import json
import math
from dataclasses import MISSING, dataclass, field, fields
from itertools import groupby
from typing import Any, Literal, NamedTuple, TypeVar, get_args, get_origin

VERSION = 1  # of the records' encoding
PROTOCOL = 2
MAX_TEXT = 2000
MAX_MEMBERS = 10_000
MAX_NAMES = 16
MAX_ARGUMENTS = 64

PREFIX = "/elasticjob/"
MEMBERS = f"{PREFIX}members/"  # followed by the pod's name; held under the member's lease
OUTCOMES = f"{PREFIX}outcomes/"  # followed by the pod's name; not leased, so an outcome outlives its agent
ACTIVITY = f"{PREFIX}activity/"  # followed by the pod's name; leased
ROUND = f"{PREFIX}round"
NEXT_ROUND = f"{ROUND}/next"  # below it, so that one watch sees both, in their order
PROGRESS = f"{PREFIX}progress"
SAVED = f"{PREFIX}saved"
CHECKPOINT = f"{PREFIX}checkpoint"
NOTICE = f"{PREFIX}notice"
IMPORTS = "/elasticjob-imports"  # from one agent to the others; outside the prefix, which the operator watches
MAX_IMPORTS_BYTES = 100_000
EXCHANGES = "/elasticjob-exchanges"  # likewise: the collectives that the script has run while it loaded
MAX_EXCHANGES_BYTES = 500_000

# drain: signal the workers, and give them the grace period.  abort: kill them, but wait for holders to pause.
# dump: log their stacks, then kill them.  exit: every member has succeeded.
Stop = Literal["drain", "abort", "dump", "exit"]

# stopped, hung: by the operator's order.  left: by a signal to the agent.
Result = Literal["succeeded", "failed", "stopped", "hung", "left"]

# working: it evaluates, saves or does other work between steps.  waiting: in a collective.
# frozen: it does not run at all.  stuck: anywhere else.
Doing = Literal["working", "waiting", "frozen", "stuck"]

# How a round's scripts are run, as `status.resizeMode` has it. Without a mode they run as under stock torchrun.
Mode = Literal["", "Auto", "SameRun", "Held"]

# damaged: a checkpoint has been skipped.  foreign: the job resumes from one that another job has written.
NoticeKind = Literal["damaged", "foreign"]

FRAMEWORKS = ("transformers", "lightning", "pytorch_lightning")

Names = tuple[str, ...]  # at most MAX_NAMES
Members = tuple[tuple[str, int, str], ...]  # pod, process count and role, in rank order


class FormatError(ValueError):
    """A record can't be read. The message completes a sentence that begins with the record's key."""


@dataclass(frozen=True)
class Registration:
    """One agent's state. The agent writes it only when it changes, because heartbeats just renew its lease."""

    host: str
    port: int  # of a TCPStore that already listens: this round's, or while idle a fresh one for the next
    procs: int
    role: str = "default"
    round: int = 0  # the latest round that it has run, or has seen begin or stop without it
    running: bool = False
    finishing: bool = False  # one of its processes has exited cleanly
    leaving: bool = False
    protocol: int = 1
    probe_port: int = 0
    unreachable: Names = ()  # the pods that have stopped answering its probes
    device: str = ""  # the kind that the node check has tried; empty if there was none, or it could not tell
    speed: int = 0  # of the slowest such device, in MFLOP/s
    check_problem: str = ""  # why that check has failed
    # The rest is for scripts that use the library.
    state_round: int = 0
    state_step: int | None = None  # None unless a worker is a holder; while it runs, the step that it began at
    saved_step: int | None = None  # of the newest checkpoint that it knows of; only kept up between rounds
    state_is_sharded: bool = False  # if so, no other member's state can replace its own
    storage_problem: str = ""  # why checkpoints can't be relied on
    differing_parts: Names = ()  # the parts of the state that differ between its ranks and others
    next_port: int = 0  # of a second TCPStore, for a round that is prepared while this one trains
    prepared: int = 0  # the number of the preparation that its workers have completed
    declined: int = 0  # the number of the preparation that they can't complete
    same_run: bool = False  # a worker has begun a framework's training in SameRun mode


@dataclass(frozen=True)
class Outcome:
    """How one member's part in a round ended. The operator judges the round from all of these."""

    round: int
    result: Result
    rank: int | None = None  # these three describe the first process to fail
    exit_code: int | None = None
    traceback: str = ""
    cause: str = ""  # one of those in `causes`
    exited_rank: int | None = None  # the first process to exit with 0 by itself, whatever the result
    step: int | None = None  # one whose gradients were not finite, or at which ranks had drifted
    sources: Names = ()  # the pods of the ranks at fault, if those are known. `rank` is then the first such rank


@dataclass(frozen=True)
class Round:
    """The operator's order: to run this round, or with `stop`, to end it.

    Under NEXT_ROUND it is an order to prepare the round. Without members, it only says that a change is coming.
    """

    number: int
    stop: Stop | None = None
    grace: int = 0
    members: Members = ()
    host: str = ""  # with `port`, the address of the first member's TCPStore
    port: int = 0
    cause: str = ""
    restarts: int = 0
    max_restarts: int = 0
    steps: int = 0  # taken in earlier rounds
    suspended: bool = False  # with `stop`: every member is about to leave
    preparation: int = 0  # numbers the attempts to prepare a round; in an order to run, the attempt to switch to
    mode: Mode = ""
    full_nodes: int = 0
    checkpoint_folder: str = ""  # that of `Checkpoint`
    traced_step: int = 0  # one whose gradients have not been finite, in which each rank is to look at its own
    skipped_steps: tuple[int, ...] = ()  # the latest whose updates are left out, also if the job comes to them again
    # These are empty until the job has saved. The last two are those of `Saved`.
    resume_args: tuple[str, ...] = field(default=(), metadata={"most": MAX_ARGUMENTS})
    saved_paths: Names = ()
    first_weights: Names = ()


@dataclass(frozen=True)
class Saved:
    """Says that a script which is restarted in each round has saved its trained weights. Any member may write it."""

    round: int
    paths: Names = ()  # the first few that it has saved to
    first_weights: Names = ()  # for each optimizer: a digest of its shapes, then digests of its untrained tensors


@dataclass(frozen=True)
class Checkpoint:
    """The newest whole checkpoint of a script that uses the library or a framework. Any member may write it."""

    round: int  # in which it was saved, or resumed from
    step: int
    path: str
    time: int  # when it was saved, in seconds since 1970
    folder: str = ""  # the output folder that has a framework's records


@dataclass(frozen=True)
class Notice:
    """Says why a round does not resume from the job's own newest checkpoint."""

    round: int
    kind: NoticeKind
    message: str


@dataclass(frozen=True)
class Progress:
    """How far training has come. Only the round's first member writes it, so its cost does not grow with the job."""

    round: int
    steps: int
    in_place: bool = False  # the processes keep their state: `steps` are committed ones, and `total` may be known
    total: int | None = None
    lost: int = 0  # steps that this round has to repeat
    stall_ms: int | None = None  # from the last step before this round to its first
    framework: str = ""  # one of FRAMEWORKS, if it runs the training loop
    resumed_from: int | None = None  # the step that this round began at. Without it, a restarted script's is unknown
    accumulation: int | None = None  # the micro-batches in a step of a framework that is resized in place
    loss: float | None = None  # of rank 0, as a mean over its latest steps


class Pace(NamedTuple):
    """Where one rank spends the time of a typical step. Times are medians, in microseconds."""

    rank: int
    busy: int  # outside collectives
    loading: int  # the part of that in DataLoaders
    waiting: int  # in collectives
    error: int  # the standard error of `busy`
    samples: int  # in a hundred steps; 0 if they are not seen


class Place(NamedTuple):
    """Where one rank is while the job takes no step."""

    rank: int
    doing: Doing
    collectives: int = 0  # how many it has started in the default group; 0 if it does not say
    where: str = ""  # its file and line in the user's code, or what work it does


@dataclass(frozen=True)
class Activity:
    """What one member's workers spend their time on. Each list has at most MAX_NAMES ranks, outliers first."""

    round: int
    paces: tuple[Pace, ...] = ()
    places: tuple[Place, ...] = ()  # empty while it steps
    batch: int | None = None  # the samples that all its ranks train on in a usual step, once that is known


Record = TypeVar("Record", Registration, Outcome, Round, Progress, Activity, Saved, Checkpoint, Notice)
OfAMember = Registration | Outcome | Progress | Activity | Saved | Checkpoint | Notice


def encode(record: OfAMember | Round) -> bytes:
    """Encodes a record as JSON. Fields that have their default are left out, to keep it small."""
    values = {f.name: getattr(record, f.name) for f in fields(record) if getattr(record, f.name) != f.default}
    if "members" in values:
        values["members"] = _packed(values["members"])
    return json.dumps({"version": VERSION, **values}, separators=(",", ":")).encode()


def decode(kind: type[Record], data: bytes) -> Record:
    """Decodes a record from JSON. Any process in the job can write these, so every field is checked."""
    try:
        values = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise FormatError("is not JSON") from error
    if not isinstance(values, dict) or values.get("version") != VERSION:
        raise FormatError(f"is not a record of version {VERSION}")
    checked = {}
    for known in fields(kind):
        if known.name in values or known.default is MISSING:
            try:
                checked[known.name] = _checked(values.get(known.name), known.type, **known.metadata)
            except TypeError:
                raise FormatError(f"has a bad field: {known.name}") from None
    return kind(**checked)


def _checked(value: Any, expected: Any, most: int = MAX_NAMES) -> Any:
    if type(value) is expected:
        if (expected is int and not 0 <= value < 2**53) or (expected is str and len(value) > MAX_TEXT):
            raise TypeError
        if expected is float and not math.isfinite(value):  # the API server would refuse the status
            raise TypeError
        return value
    if expected == Members and isinstance(value, list):
        return _unpacked(value)
    origin, options = get_origin(expected), get_args(expected)
    if origin is tuple and isinstance(value, list) and len(value) <= most:
        return tuple(_checked(item, options[0]) for item in value)
    if expected in (Pace, Place) and isinstance(value, list):
        return expected(*map(_checked, value, expected.__annotations__.values()))
    if value is None and type(None) in options:
        return None
    if origin is Literal and isinstance(value, str) and value in options:
        return value
    if type(None) in options:
        return _checked(value, options[0])
    raise TypeError


def _packed(members: Members) -> list[tuple[str, str, int, str]]:
    """Compresses the members by grouping names that differ only in their last part, as every member reads the list."""
    runs = groupby(members, key=lambda member: (member[0][: member[0].rfind("-") + 1], *member[1:]))
    return [(stem, " ".join(pod[len(stem) :] for pod, _, _ in run), procs, role) for (stem, procs, role), run in runs]


def _unpacked(runs: list[Any]) -> Members:
    members: list[tuple[str, int, str]] = []
    for run in runs:
        if type(run) is not list or len(run) != 4 or type(run[1]) is not str:
            raise TypeError
        stem, endings, procs, role = (
            _checked(run[0], str),
            run[1].split(" "),
            _checked(run[2], int),
            _checked(run[3], str),
        )
        if len(members) + len(endings) > MAX_MEMBERS:
            raise TypeError
        members += [(stem + ending, procs, role) for ending in endings]
    return tuple(members)
