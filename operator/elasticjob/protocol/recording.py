"""What a rehearsal and its workers say to each other, through files in one folder.

Each worker appends a line of JSON to a file of its own for each optimizer step. Both ends are of one release, and
nothing is kept, so these formats have no version.
"""

from typing import NamedTuple

STEPS_SUFFIX = ".steps"
PACE_FILE = "pace"

# The same few values of a model's tensors in every process. One that is on another rank's shard is None.
Fingerprint = list[float | None]
EMPTY = ""  # among an optimizer's kinds of state: what this rank would have of one that it lacks


class Pace(NamedTuple):
    """Holds the workers back, so that a quick script does not end before a change has come about."""

    free_steps: int = 0  # at the start of each round
    seconds: float = 0  # before each later step


class Inputs(NamedTuple):
    """What a model has been given to train on."""

    contents: list[str]  # a digest for each sample
    indices: list[int] | None  # their places in the dataset, if they came from a DataLoader
    values: int  # the numbers in them, which count the batch even if its first dimension is another


class StepRecord(NamedTuple):
    """One step of one optimizer on one rank."""

    time: float
    round: str  # the port of its store
    rank: int
    ranks: int
    optimizer: str  # tells a script's optimizers apart, in the same way after a restart
    number: int  # in this round, from 1
    rates: list[float]
    schedulers: dict[str, int]  # how far each has counted, by its class
    inputs: Inputs
    weights_before: Fingerprint
    weights: Fingerprint
    state_before: dict[str, Fingerprint] | None  # the optimizer's, only for a round's first step
    state: dict[str, Fingerprint]
    generators: list[int]  # a digest of each global random generator
    is_distributed: bool
    has_saved: bool  # since the step before
    has_random_layers: bool
    has_batch_norm: bool
