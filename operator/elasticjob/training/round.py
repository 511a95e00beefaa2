"""One round as a worker sees it."""

import os
import time
from dataclasses import dataclass

from elasticjob.training.errors import Interrupted
from elasticjob.training.groups import drain
from elasticjob.training.groups.group import Group
from elasticjob.training.groups.scope import Phase
from elasticjob.training.model_state.replica import Replica

_DIRTY_TIMEOUT = 0.25


@dataclass
class Round:
    """A round's process group, the ways to stop it, and the figures to report about it."""

    number: int
    reported_step: int  # as the job's status has it
    group: Group
    replica: Replica
    env: dict[str, str]
    log_files: list[int]
    resumed_from: int = 0
    steps_lost: int = 0
    stall_ms: int | None = None
    committed_at: float = 0
    step_seconds: float = 0  # between its last two commits
    draining: drain.Drain | None = None

    def enter(self) -> None:
        """Sets the round's environment variables, and redirects stdout and stderr to its log files."""
        for target, file in enumerate(self.log_files, start=1):
            os.dup2(file, target)
            os.close(file)
        os.environ.update(self.env)

    def note_commit(self, now: float) -> None:
        self.step_seconds, self.committed_at = now - self.committed_at if self.committed_at else 0, now

    def begin_drain(self) -> drain.Drain:
        """Starts the ranks' agreement on a commit to stop at, unless it has already started."""

        def ahead() -> int:
            return drain.commits_ahead(time.monotonic() - self.committed_at, self.step_seconds)

        self.draining = self.draining or drain.Drain(self.group, self.replica, ahead)
        return self.draining

    def stop_if_due(self, at_any_commit: bool = False) -> None:
        """Raises `Interrupted` if the round is over. Call it only right after a commit."""
        if self.draining and (at_any_commit or self.draining.is_due):
            self.draining.stop_here()
            raise Interrupted
        if self.group.scope.is_stopping:
            raise Interrupted

    def abort(self) -> None:
        """Aborts the group. A step that has reached its optimizer first gets a moment to reach its commit."""
        scope, deadline = self.group.scope, time.monotonic() + _DIRTY_TIMEOUT
        scope.enter(Phase.STOPPING)
        while scope.has_trained and self.replica.dirty and not scope.is_aborted and time.monotonic() < deadline:
            time.sleep(0.001)
        self.group.abort()
