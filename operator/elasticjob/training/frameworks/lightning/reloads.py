"""Lets a held job make its training loaders as it made them before, also under `reload_dataloaders_every_n_epochs`.

`train_dataloader()` may draw, count or ask for the epoch. So it is called again from the state that it was called in.
"""

import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch.nn.modules.module import register_module_forward_pre_hook

from elasticjob.training.frameworks import loader_parts
from elasticjob.training.frameworks.patches import do_nothing, replaced, replaced_in_class
from elasticjob.training.frameworks.script_state import containers
from elasticjob.training.frameworks.script_state.state import ScriptState
from elasticjob.training.model_state import generators, trees
from elasticjob.training.model_state.replica import Tree


class Reloads:
    """Records the calls of the fit loop's `setup_data`, and repeats the first and the last of them."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._fit, self._set_up = trainer, trainer.fit_loop, trainer.fit_loop.setup_data
        self.first: Tree = {}  # the counters at the first call
        self.last: Tree = {}  # the state before the last reload, and what came of it

    @property
    def has_run_the_model(self) -> bool:
        """Whether the last reload has, as to mine hard samples. It can't be repeated once the weights have changed."""
        return bool(self.last.get("has_run_the_model"))

    def set_up_first(self, record: Tree | None) -> None:
        """Makes the first loaders. `record` is this rank's, in a job that resumes."""
        self.first = record.get("first_loaded_at", {}) if record else self._counters()
        with replaced_in_class(type(self._trainer), **self.first):
            self._set_up()

    def reload(self, script: ScriptState) -> None:
        """Makes new loaders, and records the state before that."""
        trainer, called = self._trainer, set[int]()
        metrics = containers.encode(dict(trainer._logger_connector._callback_metrics))
        before = {"counters": self._counters(), "generators": generators.read_all(), "metrics": metrics}
        with suppress(pickle.PicklingError):  # a checkpoint then says that it can't be stored
            before["script"] = script.export()
        self.last = trees.copy_to_host(before)
        with register_module_forward_pre_hook(lambda module, _: called.add(id(module))):
            self._set_up()
        has_run = not called.isdisjoint(map(id, trainer.lightning_module.modules()))
        self.last["has_run_the_model"] = trainer.strategy.reduce_boolean_decision(has_run, all=False)

    def restore(self, record: Tree, script: ScriptState) -> None:
        """Repeats the last reload before a checkpoint, and then restores the script's state as of that checkpoint."""
        epoch = record["reloaded_at"] if self._trainer.reload_dataloaders_every_n_epochs else 0
        # Release 0.1 has stored only the epoch.
        self.last = record.get("reload", {"counters": {"current_epoch": epoch}} if epoch else {})
        point_back = do_nothing
        if self.last and not self.has_run_the_model:
            script.restore(self.last.get("script", record["script"]))
            generators.write(self.last.get("generators", {}))
            metrics = containers.decode(self.last.get("metrics", record["metrics"]))
            self._fit._combined_loader = None
            with (
                replaced_in_class(type(self._trainer), **self.last["counters"]),
                replaced(self._trainer._logger_connector, _callback_metrics=metrics),
            ):
                self._set_up()
            point_back = _keeping(script, self._fit._combined_loader.flattened)
        self._fit._last_train_dl_reload_epoch = record["reloaded_at"]
        script.restore(record["script"])
        point_back()

    def _counters(self) -> Tree:
        return {"current_epoch": self._trainer.current_epoch, "global_step": self._trainer.global_step}


def _keeping(script: ScriptState, loaders: Any) -> Callable[[], None]:
    """Returns a function that points the script's attributes at those loaders' parts again, after a restore.

    The restore puts copies there, which the loaders don't read. The parts get the copies' state.
    """
    parts = {id(part) for _, part in loader_parts.parts(loaders)}
    found = script.attributes.unportable(also=())
    kept = [(key, name, value) for key in found for name, value in found[key].items() if id(value) in parts]

    def point_back() -> None:
        for key, name, part in kept:
            space = script.attributes.owners[key].space
            if type(space.get(name)) is type(part):
                own = {n: v for n, v in vars(space[name]).items() if n not in loader_parts.INNER}
                vars(part).update(own)
                space[name] = part

    return point_back
