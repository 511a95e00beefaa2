"""What a rehearsal and its workers say to each other, through files in one folder.

Each worker appends a line of JSON to a file of its own for each optimizer step, and rank 0 one for each save. Both
ends are of one release, and nothing is kept, so these formats have no version.
"""

from typing import NamedTuple

STEPS_SUFFIX, SAVES_SUFFIX = ".steps", ".saves"
PACE_FILE, SETUP_FILE = "pace", "setup"

# The share by which a control run changes each gradient, unless the script computes with less precision. It is 800
# times float32's rounding, so that a ReLU which rounding happens to switch in another run also switches in this one.
LEAST_NOISE = 1e-4

# The same few values of a model's tensors in every process. One that is on another rank's shard is None.
Fingerprint = list[float | None]
EMPTY = ""  # among an optimizer's kinds of state: what this rank would have of one that it lacks


class Setup(NamedTuple):
    """How the workers of one run differ from a job's."""

    adds_noise: bool = False  # to the gradients
    sets_num_nodes: bool = False  # Lightning's, as the adapter does for a job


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
    has_dropout: bool  # which has been turned off
    epsilon: float  # of the coarsest dtype among the weights
    noise: float  # what a control run of this script changes each gradient by, as a share of it


class SaveRecord(NamedTuple):
    """One thing that rank 0 has saved."""

    after: float  # the time of its record of the first optimizer's last step
    tensors: dict[str, Fingerprint]  # by their keys and shapes
