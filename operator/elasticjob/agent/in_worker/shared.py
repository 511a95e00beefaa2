"""The layout of the counters that a worker keeps in a memory-mapped file, which its agent reads at no cost to it."""

import mmap

STEPS = 0  # of any optimizer
PAST_TRAINING = 1
FRAMEWORK = 2
RESUMED_FROM = 3  # the steps that its optimizers had taken before this process, or NaN if they don't say
BATCHES = 4  # that any DataLoader has given out
PROCESS, THREAD = 5, 6  # that took the latest step
HAS_GROUP = 7  # it has formed a process group that reaches beyond its node
SAVE_COUNTS_FROM = 8  # the step count from which its reported save is complete; infinite during a save
HANDLES_SIGTERM = 9  # whether it had a SIGTERM handler when it reported that save
LOSS = 10  # the sum of what a step passes to `backward()`, as a mean over the latest steps
LOSSES_A_STEP = 11  # how many values that is, or 0 until it is known

# Then come the latest steps, in a ring. Each has its end, its seconds in all, in collectives and in DataLoaders, its
# samples, and its share of the global batch.
KEPT_STEPS, STEP_FIELDS = 512, 6
_FIRST_STEP = 12
SIZE = 8 * (_FIRST_STEP + KEPT_STEPS * STEP_FIELDS)


def place_of(step: int) -> int:
    """Returns the index of that step's first field in the ring buffer. Steps are numbered from 0."""
    return _FIRST_STEP + step % KEPT_STEPS * STEP_FIELDS


def mapped(prefix: str) -> "memoryview[float]":
    with open(f"{prefix}.numbers", "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), SIZE)).cast("d")
