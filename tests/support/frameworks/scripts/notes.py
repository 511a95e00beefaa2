"""What the frameworks' test scripts write about themselves, in the folder that OBSERVED names.

notes/POD-PID  one JSON list to a line: what happened, the step, and its details
fault-POD      the name of a note: the pod's first process is killed when it is next to write one, once
"""

import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

FOLDER = Path(os.environ["OBSERVED"])
POD = os.environ.get("ELASTICJOB_POD_NAME", socket.gethostname())
DEVICE = os.environ.get("TEST_DEVICE", "cpu")
os.environ["NCCL_HOSTID"] = str(os.getpid())  # or NCCL would not let ranks share a GPU


def note(name, step, *details):
    order = FOLDER / f"fault-{POD}"
    if os.environ["LOCAL_RANK"] == "0" and order.exists() and order.read_text() == name:
        order.unlink()
        signal.raise_signal(signal.SIGKILL)
    if name == "batch" and "PASS_SECONDS" in os.environ:  # a benchmark's stand-in for a GPU's work
        time.sleep(float(os.environ["PASS_SECONDS"]))
        return  # a pass that asks for its rank first is repeated as a check, in every step below the full size
    (FOLDER / "notes").mkdir(exist_ok=True)
    with (FOLDER / "notes" / f"{POD}-{os.getpid()}").open("a") as file:
        print(json.dumps([name, step, int(os.environ["RANK"]), os.environ["MASTER_PORT"], *details]), file=file)


def save_shards(model):
    """All ranks call this. The observer would save only rank 0's part of the weights."""
    import torch
    from torch.distributed.fsdp import FullyShardedDataParallel

    with FullyShardedDataParallel.summon_full_params(model):
        weights = [getattr(p, "full_tensor", p.clone)().detach().cpu() for p in model.parameters()]
    if os.environ["RANK"] == "0":
        torch.save(weights, FOLDER / "whole-weights.pt")


def leave_the_checks_out():
    """Gives the benchmarks a baseline, in which the adapter follows only the objects that the framework calls."""
    from contextlib import nullcontext

    from elasticjob.training.frameworks.checks.checks import Checks
    from elasticjob.training.frameworks.script_state import owners

    Checks.installed = Checks.one_pass = lambda *_, **__: nullcontext()
    Checks.after_passes = Checks.before_commit = Checks.after_step = Checks.check_state = lambda *_, **__: None

    def find_only(roots, *_):
        found = {key: owners.Owner(key, vars(root), has_only_numbers=True) for key, root in roots.items()}
        return owners.Found(found, {}, set(), set())

    owners.find = find_only


if "WITHOUT_CHECKS" in os.environ:
    leave_the_checks_out()
if "SPOILED" in os.environ or "SPIKES" in os.environ:
    import faults  # noqa: F401
if "TIMES_CHECKS" in os.environ:
    import check_times  # noqa: F401
# Neither script has imported these by now, unless the fork server did.
note("imported", 0, not {"transformers.trainer", "lightning"}.isdisjoint(sys.modules))
