"""What one run of the script has left to be judged."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from elasticjob.rehearsal.recording import Recording


class Ending(Enum):
    """How a run ended."""

    STOPPED = auto()  # by the rehearsal, which had seen enough
    FINISHED = auto()
    FAILED = auto()
    STUCK = auto()


class Disturbance(NamedTuple):
    """A change that the rehearsal has made."""

    name: str  # as it follows "the" in a sentence
    time: float  # from when the workers were no longer held back for it


@dataclass
class Run:
    """Its steps, what was done to it, and how it ended."""

    recording: Recording = field(default_factory=Recording)
    disturbances: list[Disturbance] = field(default_factory=list)
    is_complete: bool = False  # it has trained after each of the disturbances that were planned
    ending: Ending = Ending.STOPPED
    problem: str = ""  # if it failed or was stuck
    resizes_in_place: bool = False
    framework: str | None = None
