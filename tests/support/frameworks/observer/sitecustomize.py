"""Watches and paces any training script from outside, so that the script itself stays as its author wrote it.

In the folder that OBSERVED names:
  steps/POD   one line for each optimizer step of the pod's first process, as the probe writes, with the step's number
  pace        the seconds to sleep before each step
  weights.pt  the optimized parameters, as rank 0 has them when it exits
"""

import atexit
import gc
import os
import socket
import sys
import time
from contextlib import suppress
from functools import partialmethod
from pathlib import Path

FOLDER = Path(os.environ["OBSERVED"])
POD = os.environ.get("ELASTICJOB_POD_NAME", socket.gethostname())
TURN, TURNS = map(int, os.environ.get("TURN", "0/1").split("/"))  # for jobs that take turns of a second
parameters = []
THRESHOLDS = gc.get_threshold()
gc.set_threshold(200_000)  # until the first step: collections take a quarter of the time of a framework's import


def before_step(optimizer, *_):
    gc.set_threshold(*THRESHOLDS)
    with suppress(FileNotFoundError, ValueError):
        time.sleep(float((FOLDER / "pace").read_text()))
    while int(time.time()) % TURNS != TURN:
        time.sleep(0.01)


def note_parameters(optimizer):
    parameters[:] = [parameter for group in optimizer.param_groups for parameter in group["params"]]


def note_and_load(optimizer, *arguments, load, **keywords):
    """A process that resumes at the very end takes no step."""
    note_parameters(optimizer)
    return load(optimizer, *arguments, **keywords)


def after_step(optimizer, *_):
    if any(sys._getframe(depth).f_code.co_name == "_init_optim_state" for depth in range(5)):  # only to load into
        return
    note_parameters(optimizer)
    if os.environ["LOCAL_RANK"] == "0":
        place = (int(os.environb[name]) for name in (b"RANK", b"WORLD_SIZE"))  # as text, a hook gets the full size
        number = int(next(iter(optimizer.state.values()))["step"])  # Adam's
        with (FOLDER / "steps" / POD).open("a") as log:
            print(time.time(), *place, os.getpid(), os.environ["MASTER_PORT"], number, file=log)


def save_weights():
    if parameters and os.environ["RANK"] == "0" and not (FOLDER / "whole-weights.pt").exists():
        sys.modules["torch"].save([parameter.detach().cpu() for parameter in parameters], FOLDER / "weights.pt")


def skip_finalization():
    """Python aborts if a thread of gloo's is still freeing the last collective's tensors. It must run last."""
    if parameters and not hasattr(sys, "last_value"):
        sys.stdout.flush()
        os._exit(0)


class WatchImports:
    """Adds the hooks once torch has its optimizers. It must not be imported before the script does that."""

    is_done = False

    def find_spec(self, *_):
        module = sys.modules.get("torch.optim.optimizer")
        if not self.is_done and hasattr(module, "register_optimizer_step_post_hook"):
            self.is_done = True
            module.register_optimizer_step_pre_hook(before_step)
            module.register_optimizer_step_post_hook(after_step)
            module.Optimizer.load_state_dict = partialmethod(note_and_load, load=module.Optimizer.load_state_dict)


sys.meta_path.insert(0, WatchImports())
if "IS_BASELINE" in os.environ:
    atexit.register(skip_finalization)
atexit.register(save_weights)
