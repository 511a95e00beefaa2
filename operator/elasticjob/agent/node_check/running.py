"""Runs the node check while the agent starts. GPUs are checked in a process of their own, which frees them again."""

import json
import logging
import os
import subprocess
import sys
from collections.abc import Callable

import torch

from elasticjob.agent.node_check import devices
from elasticjob.agent.node_check.devices import Result

log = logging.getLogger(__name__)

_TIMEOUT = 60


def begin(processes: int) -> Callable[[], Result]:
    """Begins to check the devices of that many training processes, and returns a function that waits for the result."""
    if os.environ.get("ELASTICJOB_NODE_CHECK") == "false":
        return Result
    if not (gpus := min(processes, torch.cuda.device_count())):
        return lambda: _logged(devices.check([torch.device("cpu")]))
    process = subprocess.Popen([sys.executable, "-m", devices.__name__, str(gpus)], stdout=subprocess.PIPE)

    def result() -> Result:
        try:
            return _logged(Result(*json.loads(process.communicate(timeout=_TIMEOUT)[0].splitlines()[-1])))
        except (subprocess.TimeoutExpired, ValueError, IndexError, TypeError):
            process.kill()
            return _logged(Result())

    return result


def _logged(result: Result) -> Result:
    if result.check_problem:
        log.warning("The node check has failed: %s", result.check_problem)
    elif not result.device:
        log.warning("The node check could not tell whether the devices work, so it has passed.")
    return result
