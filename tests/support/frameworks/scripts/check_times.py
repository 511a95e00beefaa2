"""Times the checks for NaN and for drift, and the reading of the loss, in the script that imports it.

After each step it adds the time, and the seconds that they have taken so far, to `check-times-POD` in OBSERVED.
"""

import functools
import os
import time
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

from elasticjob.agent.in_worker.losses import Losses
from elasticjob.training.finite import FiniteGradients
from elasticjob.training.sync.drift import Drift

TIMED = {
    FiniteGradients: ("begin_step", "begin_check", "message", "end_check"),
    Drift: ("check",),
    Losses: ("note", "end_step"),
}


def timed(method):
    seconds = 0

    @functools.wraps(method)
    def call(*arguments, **keywords):
        nonlocal seconds
        started = time.perf_counter()
        result = method(*arguments, **keywords)
        seconds += time.perf_counter() - started
        return result

    call.seconds = lambda: seconds
    return call


@register_optimizer_step_post_hook
def write(*_):
    seconds = sum(getattr(kind, name).seconds() for kind, names in TIMED.items() for name in names)
    with Path(os.environ["OBSERVED"], f"check-times-{os.environ['HOSTNAME']}").open("a") as file:
        print(time.time(), seconds, file=file)


for kind, names in TIMED.items():
    for name in names:
        setattr(kind, name, timed(getattr(kind, name)))
