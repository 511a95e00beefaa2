"""Defines the files, all in one folder, through which a rehearsal and its workers communicate.

Each worker appends a line of JSON to a file of its own for each optimizer step, and rank 0 one for each save. Both
ends are of one release, and nothing is kept, so these formats have no version.
"""

from typing import NamedTuple

STEPS_SUFFIX, SAVES_SUFFIX = ".steps", ".saves"
PACE_FILE, SETUP_FILE = "pace", "setup"

# The share by which a control run changes each gradient, unless the script computes with less precision. It is 800
# times float32's rounding, so that a ReLU which rounding happens to switch in another run also switches in this one.
LEAST_NOISE = 1e-4

# A sample of a model's tensor values, at the same positions in every process. A value on another rank's shard is None.
Fingerprint = list[float | None]
EMPTY = ""  # the name of no real optimizer state, whose fingerprint shows what a missing one looks like


class Setup(NamedTuple):
    """How the workers of one rehearsal run differ from those of a real job."""

    adds_noise: bool = False  # to the gradients
    sets_num_nodes: bool = False  # whether to set Lightning's num_nodes, as the adapter does in a job


class Slowdown(NamedTuple):
    """Slows the workers down, so that a quick script does not end before the change of nodes happens."""

    free_steps: int = 0  # steps without a delay at the start of each round
    seconds: float = 0  # the delay before each later step


class Inputs(NamedTuple):
    """What a model has been given to train on."""

    contents: list[str]  # a digest for each sample
    indices: list[int] | None  # their places in the dataset, if they came from a DataLoader
    values: int  # the number of elements, which measures the batch even if that is not the first dimension


class StepRecord(NamedTuple):
    """One step of one optimizer on one rank."""

    time: float
    round: str  # identifies the round by the port of its TCPStore
    rank: int
    ranks: int
    optimizer: str  # tells a script's optimizers apart, in the same way after a restart
    number: int  # in this round, from 1
    rates: list[float]
    schedulers: dict[str, int]  # each scheduler's step count, by its class
    inputs: Inputs
    tensors: dict[str, int]  # the parameters' names, in order, each with its number of values in the fingerprints
    weights_before: Fingerprint
    weights: Fingerprint
    state_before: dict[str, Fingerprint] | None  # the optimizer's, only for a round's first step
    state: dict[str, Fingerprint]
    generators: list[int]  # a digest of each global RNG's state
    is_distributed: bool
    has_saved: bool  # since the step before
    has_random_layers: bool
    has_batch_norm: bool
    has_dropout: bool  # the script has dropout, which the rehearsal has turned off
    epsilon: float  # of the coarsest dtype among the weights
    noise: float  # the relative change that a control run of this script makes to each gradient


class SaveRecord(NamedTuple):
    """One thing that rank 0 has saved."""

    after: float  # the `time` in its latest StepRecord of the first optimizer
    tensors: dict[str, Fingerprint]  # by their keys and shapes
