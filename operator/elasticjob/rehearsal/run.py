"""The data from one run of the script, which the checks judge."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from elasticjob.protocol.stacks import Stack
from elasticjob.rehearsal.recording import Recording

LOSS_OF_ALL = "loss of all nodes"


class Ending(Enum):
    """How a run ended."""

    STOPPED = auto()  # by the rehearsal, which had seen enough
    FINISHED = auto()
    FAILED = auto()
    STUCK = auto()


class Disturbance(NamedTuple):
    """A change that the rehearsal has made."""

    name: str  # as it follows "the" in a sentence
    time: float  # when it was made or, if the workers were paused for it, when they were released


class Hold(NamedTuple):
    """The operator's decision to train the script only at its full size."""

    message: str  # of the condition Resizable
    time: float


@dataclass
class RecordedRun:
    """One run of the script: its steps, its disturbances, and how it ended."""

    recording: Recording = field(default_factory=Recording)
    disturbances: list[Disturbance] = field(default_factory=list)
    is_complete: bool = False  # it has trained after each of the disturbances that were planned
    ending: Ending = Ending.STOPPED
    problem: str = ""  # if it failed or was stuck
    reason: str = ""  # of the condition Failed
    stacks: list[tuple[str, Stack]] = field(default_factory=list)  # if it was stuck, each with its node
    resizes_in_place: bool = False
    framework: str | None = None
    resize_mode: str | None = None  # as in the status, so None under `resizePolicy: Restart`
    hold: Hold | None = None
    has_one_size: bool = False

    @property
    def is_adapted(self) -> bool:
        """Whether a framework's adapter runs the script, and so controls its checkpoints, batches and schedule."""
        return bool(self.framework and self.resize_mode)
