"""The figures of the training, which are the same in every set-up."""

FULL_SIZE, ACCUMULATION, BATCH = 8, 4, 2
GLOBAL_BATCH = FULL_SIZE * ACCUMULATION * BATCH
SAMPLES = 1000 * GLOBAL_BATCH  # in an epoch
# A sleep stands in for a GPU's work on a micro-batch. It is long, because all nodes share the cores for the rest.
PASS_SECONDS = 0.5
SAVE_EVERY = 5  # steps
