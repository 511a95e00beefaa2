"""Follows what Lightning's sanity check leaves in the script's state.

It runs while a process loads, with only the ranks that load along with it. So what it leaves is right only at the full
size. A later process must get that from the job's state, as must a held job, which resumes with no sanity check.
"""

from collections.abc import Callable
from typing import Any

from elasticjob.training.errors import NeedsFullSize
from elasticjob.training.frameworks import loading
from elasticjob.training.frameworks.lightning import metrics
from elasticjob.training.frameworks.lightning.loop import script_state
from elasticjob.training.frameworks.patches import replaced
from elasticjob.training.frameworks.script_state import values
from elasticjob.training.frameworks.script_state.state import ScriptState
from elasticjob.training.model_state.replica import Replica


class SanityCheck:
    """The sanity check of one call of `Trainer.fit()`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._run = trainer, trainer._run_sanity_check
        self._backdate: Callable[[ScriptState], None] | None = None
        self._changed: list[str] = []  # the labels
        self._to_own: Callable[[], None] | None = None

    def run(self) -> None:
        """Replaces `_run_sanity_check`, and notes what that changes."""
        loop, noted = self._trainer.fit_loop.epoch_loop.val_loop, list[tuple[ScriptState, values.Summary]]()
        start = loop.on_run_start

        def note_and_start() -> None:  # only now, since making the loaders may change the DataModule
            state = script_state(self._trainer, with_lightnings_callbacks=False)
            noted.append((state, state.values.summary()))
            start()

        with replaced(loop, on_run_start=note_and_start):
            self._run()
        for state, before in noted:
            self._changed = sorted(map(state.values.label, values.differences(before, state.values.summary())))
            self._changed += filter(None, [state.find_unportable(is_thorough=True)])
            self._backdate = state.backdating()

    def add_to(self, script: ScriptState) -> None:
        """Makes its changes a part of that state, once the hooks have seen the training begin."""
        if self._backdate:
            self._backdate(script)
            extremes = metrics.read_extremes(metrics.of(self._trainer))
            self._changed += [f"the metric {path}" for path, state in extremes.items() if state["_update_count"]]
            if self._changed and loading.is_loading_together():
                self._to_own = script.attributes.remember()
        self._backdate = None

    def begin_round(self, replica: Replica, is_full: bool) -> None:
        """Makes sure that the first step sees what each rank's own check has left at the full size."""
        to_own, self._to_own = self._to_own, None
        if self._changed and not (is_full or replica.step):
            raise NeedsFullSize(f"Lightning's sanity check changes {self._changed[0]}.")
        if to_own and not replica.step:  # the hand-over has given all ranks the values of one
            to_own()
            replica.begin(replica.round or 0)
