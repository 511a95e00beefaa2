"""The advice for each problem that a rehearsal can find.

No advice undoes another, since each flag is only moved one way: the policy towards `Auto`, the sizes towards a single
size, and the steps and the timeout up.
"""

from elasticjob.rehearsal.run import RecordedRun

CRASH = "Make it run with `torchrun` on this machine first. `--logs FOLDER` keeps each node's whole output."
SLOW = "If it needs longer for its first step, raise `--timeout`. Only steps of a `torch.optim.Optimizer` are seen."
TOO_SHORT = "Give the script more steps or more frequent checkpoints, through its arguments, or raise `--steps`."
DIVERGED = "Lower the learning rate, or mend the loss, so that the weights stay finite."
FROZEN = "Check that the optimizer has the model's parameters, and that its rate is above zero."
NOT_DISTRIBUTED = "Call `init_process_group()` and use DistributedDataParallel, or use the library."
RANKS_DIFFER = (
    "Call the model through its DistributedDataParallel wrapper. If ranks hold different parts on purpose, as under "
    "FSDP1 or in a pipeline, a rehearsal can't follow them."
)
LEFT_OVER = (
    "Put `{dir}` in the argument that names the checkpoints' folder. If the script has a fixed relative path, add "
    "`--chdir {dir}`."
)
FAILS_LATER = (
    "Make it start on any number of nodes, and from its own checkpoint. `--logs FOLDER` keeps each node's output."
)
FAILS_IN_PLACE = "Make DistributedDataParallel, and all else of a process group's, inside the decorated function."
RANKS_DRIFT = "Restore the same state on every rank, and have all of them take the same steps."
PHASES = "Rehearse each phase by itself, by leaving the others out through the script's arguments."
HANGS_LATER = "Make all ranks enter the same collectives, at any size and after resuming. They must agree on the step."
OTHER_LENGTH = (
    "Count the steps that are left from the checkpoint's, and in a way that the number of ranks does not change."
)
SAVE = (
    "Save a checkpoint now and then, and load it at the start, or put the loop under `@elasticjob.run`. If it saves "
    "later, rehearse it with more frequent checkpoints or more `--steps`."
)
RESUME = (
    "Load the newest checkpoint at the start if there is one, with the weights exactly as they were trained. If the "
    "script does so only with a flag, give that as `--resume-arg`, here and for the job."
)
CHECKPOINT_DIR = "Give `State` a `checkpoint_dir` that all nodes share, and rehearse with `{dir}` as that."
SAVE_OFTEN = "To repeat fewer, save more often."
OPTIMIZER = "Save `optimizer.state_dict()` with the weights, and load it on every rank."
REPEATED_STEPS = "To repeat fewer, save on SIGTERM and more often, or put the loop under `@elasticjob.run`."
BATCH = (
    "Fix the global batch, and give each rank its share, as `elasticjob.Sampler` does. If you divide it yourself, "
    "choose one that every size divides."
)
RATE = (
    "Save and load the scheduler with the optimizer, and don't work the rate or the schedule out from the world size."
)
SAMPLES = (
    "Make a step's samples follow from its number alone, as `elasticjob.Sampler` does. With a DistributedSampler, call "
    "`set_epoch`, and skip the batches that the checkpoint has been trained on."
)
SEED = "Seed the model and the data, as with `torch.manual_seed`."
DRAWS = "Make those random numbers follow from the step and the sample alone, or turn them off for the rehearsal."
BATCH_NORM = "Use SyncBatchNorm, or a normalization that does not depend on the batch, such as GroupNorm."
PADDING = "Leave an epoch's last, short batch out, or share it out unpadded, as `elasticjob.Sampler` does."
PRECISION = "Rehearse it in float32 or with a lower learning rate, through the script's arguments."
SAVED_STATE = "Load all that the script saves, and update it in a way that the number of ranks does not change."
AUTO = "Use `--resize-policy Auto`, which is the default, here and for the job. The script needs no change for that."
WEIGHTS = (
    "Weigh each rank's loss so that their average is the mean over the global batch, and save all else that a step "
    "depends on, such as a GradScaler or a running average."
)
_ADAPTER = "elasticjob should have run this script exactly, so please report it."
_ONE_SIZE = f"{_ADAPTER} Until then, rehearse it and run it at one size, as with `--nodes N`."
_CHECKPOINTS = f"Put all that a step depends on into the framework's checkpoint. If it is there, {_ADAPTER}"


def for_run(run: RecordedRun, otherwise: str) -> str:
    """Returns the advice `otherwise` for a script with its own loop, and other advice if a framework runs the loop."""
    if not run.framework:
        return otherwise
    if not run.is_adapted:
        return AUTO
    return _CHECKPOINTS if run.has_one_size else _ONE_SIZE
