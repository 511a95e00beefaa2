"""This process's copy of the state."""

import logging
from collections.abc import Callable, Collection, Iterator
from typing import Any, Protocol

from torch import Tensor, nn

from elasticjob.training.errors import SettingsChanged
from elasticjob.training.model_state import optimizers, parts, quantized, sharding
from elasticjob.training.model_state.flags import Flags
from elasticjob.training.model_state.snapshot import RollbackPoint

log = logging.getLogger(__name__)

Tree = dict[str, Any]

# The keys of a tree for what the library itself records at a commit: the random generators, the place of a Stream,
# the `Flags` that training has changed, the parts that differ between ranks, and an adapter's virtual ranks, with
# their BatchNorm statistics.
VIRTUAL_RANKS, STATISTICS = "virtual_ranks", "statistics"
POSITIONS = ("generators", "cursors", "row", "flags", "differing", VIRTUAL_RANKS, STATISTICS)


class Loop(Protocol):
    """What the State, the samplers and the optimizers' hooks ask of the round that is training."""

    may_attach: bool

    def attach(self, parts: dict[str, Any], max_lag: int | None) -> None: ...

    def end_set_up(self) -> None:
        """Notes that the round's first samples are asked for."""

    def send_at_commit(self, message: Any) -> None:
        """Adds a Stream's message to the next commit's exchange."""

    def send_before_commit(self, message: Any) -> None:
        """Adds a message to the step's exchange, so that the commit has what the ranks receive."""

    def interrupt_if_due(self) -> None: ...

    def vote(self) -> None: ...

    def commit(self) -> None: ...


class Replica:
    """The parts of a `State`, with their step and whether they are consistent. It is hidden from the script."""

    def __init__(self) -> None:
        self.parts: dict[str, Any] = {}
        self.objects: dict[str, Any] = {}  # all that have a `state_dict`, also those inside lists and dictionaries
        self.attached: set[str] = set()  # the parts that last only for this round
        self.is_sharded = False  # it has had attached parts, or awaits them. No single rank then holds the state
        self.step = 0
        self.positions: Tree = {}  # as of the last commit. Each is replaced whole, and never changed
        self.coming: Tree = {}  # the positions that the next commit gives it
        self.stage = 0  # the number of commits since that step for other work, such as an evaluation
        self.round: int | None = None  # the latest in which this was the job's state; None in a new process
        self._dirty = False
        self.sampling: dict[str, int] | None = (
            None  # the Sampler's or the Stream's settings, which give `step` a meaning
        )
        self.ranks_a_sample = 1  # how many ranks get the same samples: the tensor-parallel size
        self.total: int | None = None
        self.check_step: Callable[[], None] = lambda: None  # it raises if the gradients must not be applied
        self.after_mending: Callable[[], None] = lambda: None  # an adapter has its virtual ranks' buffers too
        self.place: tuple[int, int] | None = None  # its rank and the world size at its last hand-over
        self.overwrite_differences_at: int | None = None  # the step of a checkpoint to load although parts differed
        self._warned_of: set[str] = set()
        self.may_differ: set[str] = set()  # the parts that are not compared
        self.loop: Loop | None = None  # while the script's function runs
        self._snapshot: RollbackPoint | None = None
        self._flags: list[Flags] = []  # of the lasting parts, and then of the attached ones

    @property
    def dirty(self) -> bool:
        """Whether it is partly changed, by a step or by a hand-over."""
        return self._dirty

    @property
    def holds(self) -> bool:
        """Whether this rank is a holder: it has the job's complete state as of some commit."""
        return self.round is not None and not self.dirty

    @property
    def differing(self) -> set[str]:
        """The parts that differed between ranks when they were last compared."""
        return set[str]().union(*self.positions.get("differing", {}).values())

    def note_differing(self, check: str, names: Collection[str]) -> None:
        """Records which parts one kind of check finds to differ. The record is saved and sent with the state."""
        found = self.positions.get("differing", {}) | {check: sorted(names)}
        self.positions = self.positions | {"differing": {kind: own for kind, own in found.items() if own}}
        for name in sorted(set(names) - self._warned_of):
            self._warned_of.add(name)
            log.warning("%s differs between ranks. The job can't go on through a change of nodes while it does.", name)

    def put(self, name: str, part: Any) -> None:
        """Adds or replaces a part."""
        if self.loop and (parts.is_object(part) or any(key.partition("[")[0] == name for key in self.objects)):
            raise TypeError(
                f"state.{name} must be set before training begins: a rank that joins later would lack it. "
                "Pass what the function builds to state.attach()."
            )
        sharding.refuse(name, part)
        self.parts[name] = part
        if not self.loop:
            self.find_objects()

    def find_objects(self) -> None:
        """Notes the objects in the parts as they are now. A script may fill a list after it has made the State."""
        self.objects = dict(found for name, part in self.parts.items() for found in parts.find_objects(name, part))
        self.refuse_sharding()

    def follow_flags(self) -> None:
        """Makes `requires_grad` and the training modes a part of the state, starting from what they are now."""
        self._flags = [Flags(self.parts)]
        self.positions = {key: value for key, value in self.positions.items() if key != "flags"}

    def refuse_sharding(self) -> None:
        for name, part in (self.parts | self.objects).items():
            if not self.is_attached(name):
                sharding.refuse(name, part)

    def is_attached(self, name: str) -> bool:
        """Whether the part or object with that name was added by `attach`."""
        return name.partition("[")[0] in self.attached

    def attach(self, new: dict[str, Any]) -> None:
        """Adds parts for this round. The replica is dirty until `begin`."""
        self.begin_change()
        self.parts |= new
        self.attached, self.is_sharded = set(new), True
        self._flags.append(Flags(new))
        self.find_objects()

    def detach(self) -> None:
        """Drops the attached parts, so that their memory is free for the next round."""
        if self.attached:
            self.objects = {name: found for name, found in self.objects.items() if not self.is_attached(name)}
            for name in self.attached:
                del self.parts[name]
            self.attached, self._snapshot = set(), None
            self._flags.pop()

    def parameter_names(self) -> optimizers.Names:
        return optimizers.parameter_names({n: o for n, o in sorted(self.objects.items()) if isinstance(o, nn.Module)})

    def modules(self) -> list[nn.Module]:
        return [found for found in self.objects.values() if isinstance(found, nn.Module)]

    def optimizers(self) -> list[Any]:
        return [found for found in self.objects.values() if sharding.is_optimizer(found)]

    def optimized_parameters(self) -> Iterator[Tensor]:
        return (p for optimizer in self.optimizers() for group in optimizer.param_groups for p in group["params"])

    def parameters(self) -> list[Tensor]:
        """Returns the parameters of the modules and the optimizers, without duplicates."""
        of_modules = (parameter for module in self.modules() for parameter in module.parameters())
        return list(dict.fromkeys((*of_modules, *self.optimized_parameters())))

    def export(self) -> Tree:
        """Returns the whole state as a tree. Its tensors are the live ones, not copies."""
        names = {id(parts.as_given(found)): name for name, found in self.objects.items()}
        of_parameters = self.parameter_names() if self.attached else {}

        def state_dict(name: str, found: Any) -> Any:
            by_names = self.is_attached(name) and sharding.is_optimizer(found)
            return optimizers.export(found, of_parameters) if by_names else found.state_dict()

        values = {name: part for name, part in self.parts.items() if name not in {*self.objects, *self.attached}}
        return {
            "step": self.step,
            "sampling": self.sampling,
            "objects": {name: state_dict(name, found) for name, found in sorted(self.objects.items())},
            "values": parts.with_placeholders(values, names),
            **self.positions,
        }

    def upgrade(self, tree: Tree) -> Tree:
        """Converts a checkpoint of the first release to the current format.

        That release treated a list or a dictionary of objects as a plain value, and pickled the objects whole.
        """
        found = (item for name, value in tree["values"].items() for item in parts.find_objects(name, value))
        pickled = {name: saved for name, saved in found if name in self.objects}
        return tree | {
            "objects": tree["objects"] | {name: saved.state_dict() for name, saved in pickled.items()},
            "values": parts.with_placeholders(tree["values"], {id(saved): name for name, saved in pickled.items()}),
        }

    def check_fit(self, tree: Tree, source: str, yet_to_attach: Collection[str] = ()) -> None:
        """Raises if that tree comes from a script with other parts or other sampling, which would train wrongly."""
        if tree["sampling"] != self.sampling and tree["step"]:
            ours, theirs = (_describe(sampling) for sampling in (self.sampling, tree["sampling"]))
            raise SettingsChanged(
                f"The script has {ours}, but {source} took its {tree['step']} steps with {theirs}. Samples would be "
                "repeated or skipped. Restore those settings, or start afresh in another checkpoint_dir."
            )
        if tree["objects"].keys() != {*self.objects, *yet_to_attach}:
            raise ValueError(f"The State has {sorted(self.objects)}, but {source} has {sorted(tree['objects'])}.")

    def restore(self, tree: Tree) -> None:
        """Loads a tree into the parts, in place. The replica is dirty until `begin`."""
        self.begin_change()
        for name, state_dict in tree["objects"].items():
            with optimizers.exact_loading():
                _load(self.objects[name], state_dict)
        restorer = parts.Restorer(self.objects, tree["objects"])
        for name, value in tree["values"].items():
            self.parts[name] = restorer.restore(self.parts.get(name), value)
        self.step, self.positions = tree["step"], {key: tree[key] for key in POSITIONS if key in tree}

    def begin(self, number: int) -> None:
        """Marks the replica as the job's clean state in round `number`, and takes the first snapshot."""
        if self._flags:  # the other parts' flags are restored before any are attached
            self._flags[-1].restore(self.positions.get("flags", {}))
        self._snapshot = RollbackPoint(self.parts, self.objects.values())
        self.round, self.stage, self._dirty = number, 0, False
        self.coming = {}

    def committed(self, name: str) -> Any:
        """Returns the `state_dict` that a small object had at the last commit."""
        assert self._snapshot
        return self._snapshot.state_dicts[id(self.objects[name])]

    def begin_change(self) -> None:
        """Marks the replica dirty, before a change that can't be undone."""
        self._dirty = True

    def cancel_change(self) -> None:
        """Marks the replica clean again, because the change did not begin after all."""
        self._dirty = False

    def commit(self, is_step: bool = True) -> None:
        """Commits a step or a stage: marks the replica clean, and takes the snapshot that a rollback returns to."""
        assert self._snapshot
        self._snapshot.take()
        if self._flags:
            self.coming["flags"] = {name: flag for flags in self._flags for name, flag in flags.changes().items()}
        self.step, self.stage = (self.step + 1, 0) if is_step else (self.step, self.stage + 1)
        self.positions, self.coming, self._dirty = self.positions | self.coming, {}, False

    def mend_buffers(self) -> None:
        """Takes the NaN and infinite numbers of a skipped step out of the buffers, such as BatchNorm's statistics."""
        assert self._snapshot
        self._snapshot.mend_buffers()
        self.after_mending()

    def roll_back(self) -> None:
        """Undoes a step that did not reach its optimizer. If that can't be done, the replica is dirty."""
        for parameter in self.parameters():
            parameter.grad = None
        if self.holds and self._snapshot:
            self._dirty = not self._snapshot.undo()
            for flags in self._flags:
                flags.restore(self.positions.get("flags", {}))


def _load(found: Any, state_dict: Any) -> None:
    """Loads a `state_dict`. A quantized layer lists its scales among its weights, but does not take them back."""
    if isinstance(found, nn.Module) and quantized.has_layers(found) and state_dict.keys() == found.state_dict().keys():
        found.load_state_dict(state_dict, strict=False)
    else:
        found.load_state_dict(state_dict)


def _describe(sampling: dict[str, int] | None) -> str:
    if not sampling:
        return "no Sampler"
    settings = ", ".join(f"{name}={value}" for name, value in sampling.items())
    return f"{'Stream' if 'lanes' in sampling else 'Sampler'}({settings})"
