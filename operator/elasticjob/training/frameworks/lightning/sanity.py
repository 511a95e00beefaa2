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
from elasticjob.training.frameworks.patches import is_a, replaced
from elasticjob.training.frameworks.script_state import containers, values
from elasticjob.training.frameworks.script_state.state import ScriptState
from elasticjob.training.groups import messages
from elasticjob.training.model_state import digests
from elasticjob.training.model_state.replica import Replica
from elasticjob.training.model_state.samples import Sample


class SanityCheck:
    """The sanity check of one call of `Trainer.fit()`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._run = trainer, trainer._run_sanity_check
        self._backdate: Callable[[ScriptState], None] | None = None
        self._changed: list[str] = []  # the labels
        self._has_loaded_together = False
        self._to_own: Callable[[], None] | None = None

    def run(self) -> None:
        """Replaces `_run_sanity_check`, and notes what that changes."""
        loop, noted = self._trainer.fit_loop.epoch_loop.val_loop, list[_Before]()
        start, end = loop.on_run_start, loop.on_run_end

        def note_and_start() -> None:  # only now, since making the loaders may change the DataModule
            noted.append(_Before(self._trainer))
            start()

        def accept_and_end() -> Any:
            noted[0].accept_buffers()
            return end()

        with replaced(loop, on_run_start=note_and_start, on_run_end=accept_and_end):
            self._run()
        for before in noted:
            self._changed = before.changes()
            self._backdate = before.state.backdating(_state_of(self._trainer) if self._changed else before.state)

    def add_to(self, script: ScriptState) -> None:
        """Makes its changes a part of that state, once the hooks have seen the training begin."""
        if self._backdate:
            self._backdate(script)
            extremes = metrics.read_extremes(metrics.of(self._trainer))
            self._changed += [f"the metric {path}" for path, state in extremes.items() if state["_update_count"]]
            self._has_loaded_together = loading.is_loading_together()
            if self._has_loaded_together:
                self._to_own = script.attributes.remember()
        self._backdate = None

    def begin_round(self, replica: Replica, is_full: bool) -> None:
        """Makes sure that a first step sees what each rank's check has left at the full size. It is a collective."""
        to_own, self._to_own = self._to_own, None
        rows = [] if replica.step else messages.gather([self._changed[:1], self._has_loaded_together])
        for label in (label for labels, _ in rows for label in labels):
            if not (is_full and any(has_loaded_together for _, has_loaded_together in rows)):
                raise NeedsFullSize(f"Lightning's sanity check changes {label}.")
            if to_own:  # the hand-over has given all ranks the values of one
                to_own()
                replica.begin(replica.round or 0)
            return


class _Before:
    """What the script and its training had as the sanity check began."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self.state = trainer, _state_of(trainer)
        self._values, self._settings = self.state.values.summary(), self._read_settings()
        is_sharded = is_a(trainer.strategy, "FSDPStrategy")
        self._weights = Sample([] if is_sharded else list(trainer.lightning_module.parameters()))
        self._weights.take()

    def accept_buffers(self) -> None:
        """Leaves out what the forward passes have done to the buffers. They fill caches and cast, in any process."""
        self.state.accept_buffers()
        self._values |= {name: text for name, text in self.state.values.summary().items() if name[0] == values.BUFFER}

    def changes(self) -> list[str]:
        """Returns the labels of what has changed."""
        own = self.state.values
        names = values.differences(self._values, own.summary())
        found = sorted(own.label(name) for name in names if not self._is_new_and_empty(name))
        found += filter(None, [self.state.find_unportable(is_thorough=True)])
        found += ["a learning rate or a scheduler"] * (self._settings != self._read_settings())
        return found + ["the weights"] * (not self._weights.is_unchanged())

    def _is_new_and_empty(self, name: values.Name) -> bool:
        """Whether it is such as a list for a validation's outputs, which holds nothing that the check has measured."""
        holder, at = self.state.values.place_of(name)
        is_new = self.state.attributes.initial_values().get((id(holder), at)) is ...
        return is_new and isinstance(holder[at], containers.KINDS) and not holder[at]

    def _read_settings(self) -> int:
        trainer = self._trainer
        groups = [group | {"params": None} for optimizer in trainer.optimizers for group in optimizer.param_groups]
        schedulers = [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]
        return digests.of_data([groups, schedulers, trainer.should_stop])


def _state_of(trainer: Any) -> ScriptState:
    return script_state(trainer, with_lightnings_callbacks=False)
