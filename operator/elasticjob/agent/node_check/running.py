"""Runs the node check while the agent starts. GPUs are checked in a process of their own, which frees them again."""

import json
import logging
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from elasticjob.agent.node_check import devices
from elasticjob.agent.node_check.devices import Result

log = logging.getLogger(__name__)

_TIMEOUT, _KILL_TIMEOUT = 60, 10


def begin(processes: int, folder: Path) -> Callable[[], Result]:
    """Begins to check the devices of that many training processes, and returns a function that waits for the result."""
    if os.environ.get("ELASTICJOB_NODE_CHECK") == "false":
        return Result
    if not (gpus := min(processes, torch.cuda.device_count())):
        torch.set_num_threads(1)  # so that a larger machine has the same speed
        return lambda: _logged(devices.check([torch.device("cpu")]))
    (file := folder / "node-check.json").write_text("[]")  # NCCL writes to the process's stdout
    process = subprocess.Popen([sys.executable, "-m", devices.__name__, str(gpus), file])

    def result() -> Result:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_TIMEOUT)
        process.kill()
        with suppress(subprocess.TimeoutExpired):  # one that is stuck in the driver ignores even that
            process.wait(_KILL_TIMEOUT)
        return _logged(Result(*json.loads(file.read_text() or "[]")))

    return result


def _logged(result: Result) -> Result:
    if result.check_problem:
        log.warning("The node check has failed: %s", result.check_problem)
    elif not result.device:
        log.warning("The node check could not tell whether the devices work, so it has passed.")
    return result
