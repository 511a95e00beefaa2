"""All that a Trainer keeps besides its model, optimizer and scheduler."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import has_length

from elasticjob.training.frameworks.patches import package_of
from elasticjob.training.frameworks.script_state.state import ScriptState
from elasticjob.training.frameworks.virtual.loader import FullSizeLoader

# The TrainingArguments that the adapter patches temporarily, and that are therefore not tracked.
_REPLACED = (
    "eval_on_start",
    "ignore_data_skip",
    "save_only_model",
    "save_on_each_node",
    "save_total_limit",
    "push_to_hub",
    "average_tokens_across_devices",
)
_BY_RANK = ("is_world_process_zero", "is_local_process_zero")


@dataclass
class Position:
    """Where the loop is. Trainer has these in local variables."""

    epoch: int = 0
    batch: int = 0  # how many of the epoch's batches each virtual rank has trained on
    epoch_has_begun: bool = False
    evaluates_first: bool = False
    learning_rate: float | None = None  # of the last step, for its log


class _History:
    """A snapshot of Trainer's log history. Its entries never change, so `deepcopy` shares it."""

    def __init__(self, entries: list[Any]) -> None:
        self.entries = list(entries)

    def __deepcopy__(self, memo: Any) -> "_History":
        return self


def script_state(trainer: Any, loader: Any, ignored: Collection[str] = ()) -> ScriptState:
    """Starts tracking the state that the script keeps in its Trainer, its callbacks, its model and its data."""
    callbacks = trainer.callback_handler.callbacks
    with_state = [c for c in callbacks if isinstance(c, ExportableState) or package_of(c) != "transformers"]
    in_the_state = [trainer.optimizer, trainer.lr_scheduler, trainer.accelerator.scaler]
    settings = [trainer.args, getattr(trainer.model, "config", None)]
    return ScriptState(
        [trainer, *with_state],
        [trainer.model],
        in_the_state,
        filter(lambda found: found is not None, [loader]),
        settings,
        {*ignored, *_REPLACED},
    )


class Loop:
    """The part of the state that says what Trainer has done, and what it is to do next."""

    def __init__(self, trainer: Any, loader: FullSizeLoader, position: Position) -> None:
        self._trainer, self._loader, self.position = trainer, loader, position
        self.state = trainer.state  # Trainer makes a new one whenever its loop is entered
        self.loss = torch.zeros((), device=trainer.args.device)  # the steps' sum since the last log, on all ranks alike
        self.grad_norm: Any = None
        without_end = self.state.max_steps * trainer.args.gradient_accumulation_steps
        self.epoch_batches: int = len(loader) if has_length(loader) else without_end  # as Trainer counts them
        self.script = script_state(trainer, loader)

    def state_dict(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self.state).items() if name not in _BY_RANK}
        return self.own() | {"state": state | {"log_history": _History(self.state.log_history)}}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        vars(self.state).update(saved["state"], log_history=list(saved["state"]["log_history"].entries))
        self.load_own(saved)

    def load_own(self, saved: dict[str, Any]) -> None:
        vars(self.position).update({name: saved["position"][name] for name in vars(self.position)})
        vars(self._trainer.control).update(saved["control"])
        self.loss.copy_(torch.as_tensor(saved["loss"]))
        self.grad_norm, self._loader.seed = saved["grad_norm"], saved["seed"]
        self.script.attributes.restore(saved["numbers"])
        self.script.switches.restore(saved["switches"])
        for key, attributes in saved["callbacks"].items():
            if key in self.script.roots:
                vars(self.script.roots[key]).update(attributes)

    def adopt(self, state: Any) -> None:
        """Loads a checkpoint's TrainerState, but keeps the script's current totals and intervals."""
        kept = (*_BY_RANK, "max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps")
        exported = self.state.stateful_callbacks | state.stateful_callbacks
        vars(self.state).update({n: v for n, v in vars(state).items() if n not in kept}, stateful_callbacks=exported)

    def restore_callbacks(self) -> None:
        """Gives the callbacks the attributes that the adopted TrainerState has for them."""
        for key, callback in self.script.roots.items():
            kind, _, number = key.partition(" ")
            saved = self.state.stateful_callbacks.get(kind, [])
            for fields in (saved if isinstance(saved, list) else [saved])[int(number) - 1 : int(number)]:
                vars(callback).update(fields.get("attributes", {}))

    def own(self) -> dict[str, Any]:
        """Returns the loop's state that `trainer_state.json` lacks."""
        exportable = {key: c for key, c in self.script.roots.items() if isinstance(c, ExportableState)}
        return {
            "position": dict(vars(self.position)),
            "control": dict(vars(self._trainer.control)),
            "loss": self.loss,
            "grad_norm": self.grad_norm,
            "seed": self._loader.seed,
            "numbers": self.script.attributes.changes(),
            "switches": self.script.switches.read(),
            "callbacks": {key: callback.state().get("attributes", {}) for key, callback in exportable.items()},
        }
