"""One round as a worker sees it."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from elasticjob.training.errors import Interrupted
from elasticjob.training.groups import messages
from elasticjob.training.groups.drain import Drain
from elasticjob.training.groups.exchange import Stop
from elasticjob.training.groups.group import Group
from elasticjob.training.groups.scope import Phase
from elasticjob.training.model_state.replica import Replica

_DIRTY_TIMEOUT = 0.25
_STRAGGLER_TIMEOUT = timedelta(seconds=5)


@dataclass
class Round:
    """A round's process group, the ways to stop it, and the figures to report about it."""

    number: int
    reported_step: int  # as the job's status has it
    group: Group
    replica: Replica
    env: dict[str, str]
    log_files: list[int]
    traced_step: int = 0  # whose gradients have not been finite
    skipped_steps: Sequence[int] = ()
    resumed_from: int = 0
    steps_lost: int = 0
    stall_ms: int | None = None
    draining: Drain | None = None
    have_all_stopped: bool = False  # at the same commit

    def enter(self) -> None:
        """Sets the round's environment variables, and redirects stdout and stderr to its log files."""
        for target, file in enumerate(self.log_files, start=1):
            os.dup2(file, target)
            os.close(file)
        os.environ.update(self.env)

    def begin_drain(self) -> Drain:
        """Notes the order to stop at a commit, unless it has already come."""
        self.draining = self.draining or Drain(self.group)
        return self.draining

    def wants_stop(self) -> Stop:
        return self.draining.wish if self.draining else Stop.NO

    def stop_if_due(self, is_agreed: bool) -> None:
        """Ends the round, by raising, if it is stopping or all ranks have agreed to. Call it right after a commit."""
        if is_agreed:
            self.have_all_stopped = True
            with suppress(RuntimeError):  # a rank that has passed it may have closed its connections
                messages.begin_barrier().wait(_STRAGGLER_TIMEOUT)  # so that no rank's step is broken off
            if not (self.draining or self.group.scope.is_stopping):
                raise dist.DistNetworkError("Connection closed by peer, which alone was told to stop.")
            self.group.abort()
        if self.group.scope.is_stopping:
            raise Interrupted

    def abort(self) -> None:
        """Aborts the group. A step that has reached its optimizer first gets a moment to reach its commit."""
        scope, deadline = self.group.scope, time.monotonic() + _DIRTY_TIMEOUT
        scope.enter(Phase.STOPPING)
        while scope.has_trained and self.replica.dirty and not scope.is_aborted and time.monotonic() < deadline:
            time.sleep(0.001)
        self.group.abort()
