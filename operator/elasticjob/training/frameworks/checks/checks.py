"""Runs the checks at the right points of each step, so that a step which is not exact is never committed."""

import functools
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from elasticjob.training.callers import Call
from elasticjob.training.compat import functions
from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks.checks import constants, decisions
from elasticjob.training.frameworks.checks.gradients import Gradients
from elasticjob.training.frameworks.checks.own_values import OwnValues
from elasticjob.training.frameworks.checks.probe import Probe
from elasticjob.training.frameworks.checks.probing import SHARE_OF_TIME, Decisions, Probing
from elasticjob.training.frameworks.checks.world import LoopPhase, Simulated, World
from elasticjob.training.frameworks.patches import do_nothing, replaced
from elasticjob.training.frameworks.script_state import values
from elasticjob.training.frameworks.script_state.state import ScriptState
from elasticjob.training.frameworks.script_state.values import Name, Summary
from elasticjob.training.frameworks.virtual import persistent, rank_values
from elasticjob.training.frameworks.virtual.passes import Pass, collectives_started
from elasticjob.training.frameworks.virtual.ranks import VirtualRanks
from elasticjob.training.groups import messages
from elasticjob.training.model_state.replica import VIRTUAL_RANKS, Replica

_STEPS_BETWEEN_COMPARISONS = 100
_MOST_COMPARED = 2000
_HAS_WORKERS = "has persistent workers"  # in an entry


class Checks:
    """Runs the checks for one training. Each raises `UnsupportedScript` if it fails.

    At the full size a pass is stock DDP's, so there the costly checks run only at steps 1, 2, 4, 8 and so on, to tell
    the user early. Below it they run at every step.
    """

    def __init__(
        self, model: nn.Module, ddp: Any, state: ScriptState, replica: Replica, ranks: VirtualRanks, is_sharded: bool
    ) -> None:
        """`ddp` is None if the model is sharded, or trains on one rank."""
        self._ranks, full_size = ranks, ranks.full_size
        self._state, self._replica, self._full_size, self._is_sharded = state, replica, full_size, is_sharded
        self._values, self._gradients = state.values, Gradients(model, state.tensors, is_sharded)
        self._world = World(full_size, self._note_hook_collective)
        self._probe = Probe(model, self._world, self._values, ddp, is_sharded, OwnValues(state, ranks, replica, ddp))
        self._by_rank: set[Name] = set()  # the values that differ by rank
        self.decisions: Decisions = tuple  # the adapter sets this
        self._probing = Probing(
            self._probe, self._world, self._values, replica, self._by_rank, lambda: self.decisions()
        )
        self._look_at = 0.0
        self.hooks_read_batches = False  # the adapter sets this
        self.unreduced: list[Tensor] = []  # those that DDP knows nothing of
        self.forget_checkpoints_after: Callable[[int], None] = do_nothing
        self.begin_round(full_size)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Installs the patches and hooks that watch the script, inside the block."""
        after_update = functions.outside_graphs(lambda *_: self._after_update())  # before a scheduler changes the rates
        with (
            self._world.installed(),
            self._probe.backward_code.watching(),
            register_optimizer_step_post_hook(after_update),
        ):
            yield

    def begin_round(self, size: int) -> None:
        self._size, self._is_full = size, size == self._full_size
        self._world.thread, self._world.phase = threading.get_ident(), LoopPhase.HOOKS
        self._probing.begin_round(self._is_full)
        self._summaries: list[Summary] = []  # after each of a batch's passes
        self._before_hook: tuple[str, Summary, Any] | None = None  # at a hook's collective: its place, and the values
        self._data: dict[str, Any] | None = None  # as of the last commit
        self._has_passed = False
        self._gradients.begin_round()

    def watch_constants(self, names: set[Name]) -> None:
        """Has the passes probed for those values, which differ by rank from the start. Nothing else may use one."""
        names = {name for name in names if name[0] in self._state.found.owners}  # rank 0 may have more callbacks
        self._by_rank |= names
        self._state.constants_by_rank = names - self._state.attributes.changed_names()
        if use := constants.find_use(self._state):
            raise UnsupportedScript(f"{use}, which differs between the ranks", constants.WAY_OUT)

    @contextmanager
    def one_pass(self, virtual: Pass | None = None) -> Iterator[None]:
        """Watches the forward and the backward pass of one rank's batch. At the full size it needs no description."""
        self._check_hook()
        is_padding = bool(virtual and virtual.is_padding)
        if is_padding:  # a padding pass's gradients are kept apart
            self._gradients.forget()
        world, is_full = self._world, self._is_full
        before = collectives_started() if virtual and not virtual.reduces else None
        decided = None if is_full else self.decisions()
        is_first_pass, self._has_passed = not (self._has_passed or self._replica.step), True
        with (
            self._ranks.values.as_first(is_first_pass and self._full_size > 1) if is_full else nullcontext(),
            world.during(LoopPhase.PASS),
            replaced(world, shown=virtual and Simulated(virtual.rank, self._full_size)),
            nullcontext() if is_padding else self._probing.one_pass(),
            self._gradients.one_pass(
                not is_full or self._is_inspected, virtual.after_backward if virtual else do_nothing
            ),
        ):
            yield
        if is_padding:
            self._gradients.forget()
        if not is_full and world.first_asked is not None and decided != self.decisions():
            raise UnsupportedScript(
                "A training step uses other ranks, and sets a learning rate or stops training", "Use the step number"
            )
        if before is not None and collectives_started() > before:
            raise UnsupportedScript(
                "A training step has a collective in compiled code", "Use only the rank's own batch"
            )
        if virtual and virtual.is_one_of_several:
            self._summaries.append(self._values.summary())

    @contextmanager
    def before_another_pass(self, reads_batch: bool) -> Iterator[None]:
        """Watches hooks that run again for another virtual rank. No pass may need their changes, which are undone."""
        before = self._values.summary() if reads_batch else None
        with self._gradients.keeping_weights():
            yield
        if before is not None:
            self._by_rank |= values.differences(before, self._values.summary())

    def remember(self) -> Callable[[], None]:
        """Returns a function that restores the script's current values, including those of its metrics."""
        return self._values.remember()

    def after_passes(self, repeat: Callable[[int], Any], ends_step: bool) -> None:
        """Probes the loss if that is needed. `repeat(i)` runs this process's i-th pass again."""
        summaries, self._summaries = self._summaries, []
        self._by_rank |= self._ranks.values.differing  # a new process has not seen them compared
        for summary in summaries[1:]:
            self._by_rank |= values.differences(summaries[0], summary)
        if ends_step:
            self._gradients.end_step()
            if any(parameter.requires_grad and parameter.grad is not None for parameter in self.unreduced):
                raise UnsupportedScript(
                    "Each rank trains its own copy of a parameter that was frozen or outside the model as DDP was made",
                    "Train it from the start, with a learning rate of 0",
                )
        if self._full_size == 1 or (self._is_sharded and not ends_step):
            return
        if found := self._probing.after_passes(repeat):
            if found.exact_until is not None:
                self.forget_checkpoints_after(found.exact_until)
                self._refuse(found.cause, "Use only the rank's own batch")
            raise UnsupportedScript(found.cause, "Use only the rank's own batch")  # the last commit can be saved
        if ends_step and self._replica.step:  # the ranks' values have been compared, and probed if they differ
            self._ranks.values.settle()

    def before_commit(self, is_step: bool = True) -> None:
        self._check_hook()
        self._check_decisions()
        self._check_persistent_workers()
        if label := self._ranks.values.find_changed():
            self._refuse(f"A hook changes {label}, of which the loss needs each rank's own", rank_values.WAY_OUT)
        before, self._data = self._data, self._state.attributes.of_the_data()
        for label, _ in before.items() ^ self._data.items() if is_step and before is not None else ():
            # Each rank would have its own, and a loader may have made its next batches already.
            self._refuse(f"Training changes {label} within an epoch", "Change the data only between epochs")
        started = time.monotonic()
        is_thorough = started >= self._look_at or self._is_inspected
        self.check_state(is_thorough)
        if is_thorough:
            self._look_at = started + (time.monotonic() - started) / SHARE_OF_TIME

    def after_step(self) -> None:
        """Finds which values differ by rank, at steps 1, 2, 4 and so on and at every 100th. It is a collective."""
        step = self._replica.step
        if dist.get_world_size() == 1 or not (step.bit_count() == 1 or step % _STEPS_BETWEEN_COMPARISONS == 0):
            return
        summary = dict(list(self._values.summary().items())[:_MOST_COMPARED])
        rows = messages.gather({_short(name): _short(text) for name, text in summary.items()})
        self._by_rank |= {n for n, text in summary.items() if any(row.get(_short(n)) != _short(text) for row in rows)}
        self.compare_carried()

    def compare_carried(self) -> None:
        """Checks that the ranks with the same commit have changed the script's tensors alike. It is a collective."""
        replica = self._replica
        if replica.holds:
            self.check_state()
        summary = self._state.carried.summary()
        place = [replica.round, replica.step, replica.stage] if replica.holds else None
        rows = messages.gather([place, _short(summary), min(summary, default="")])
        alike = [row[1:] for row in rows if place and row[0] == place]
        if len({digest for digest, _ in alike}) > 1:
            label = max(label for _, label in alike)
            self._refuse(f"Training changes {label}, or another such tensor, differently by rank", "Keep them the same")

    def check_state(self, is_thorough: bool = True) -> None:
        """Checks that a checkpoint or a hand-over would have all that training has changed."""
        if label := self._state.find_unportable(is_thorough, carries=not self._is_sharded):
            self._refuse(
                f"Training changes {label}, which a new node would not load with the model or the optimizer",
                "Make it a submodule of the model, or a persistent buffer that is never None",
            )
        # A single process has no other to compare with.
        is_in_doubt = self._size == 1 < self._full_size and (self.hooks_read_batches or self._by_rank)
        if is_in_doubt and (label := self._state.tensors.find_carried(outside_modules=not self.hooks_read_batches)):
            self._refuse(f"A hook changes {label}, and may use a rank's own batches for that", "Use only the weights")

    @property
    def _is_inspected(self) -> bool:
        """Whether the number of the step in progress is a power of two."""
        return (self._replica.step + 1).bit_count() == 1

    def _check_decisions(self) -> None:
        """Refuses a script whose learning rate, gradients or stop depend on a counter that differs by rank.

        A process with several virtual ranks keeps only the first one's counters.
        """
        if self._state.constants_by_rank:
            self._state.constants_by_rank -= self._state.attributes.changed_names()
        for name in sorted(self._by_rank - self._state.constants_by_rank) if self._full_size > 1 else ():
            is_count = name in self._probe.from_others or self._values.is_number(name)
            if is_count and name[1].rpartition(".")[2] in self._names_that_decide:
                label = self._values.label(name)
                cause = f"A learning rate, a gradient or early stopping uses {label}, which depends on the ranks"
                self._refuse(cause, "Use the step number")

    def _check_persistent_workers(self) -> None:
        """Refuses workers that draw. A held job can go on only from a commit before any had started."""
        if persistent.have_drawn():
            if any(_HAS_WORKERS in entry for entry in self._replica.positions.get(VIRTUAL_RANKS, ())):
                self.forget_checkpoints_after(0)
                self._replica.begin_change()
            raise UnsupportedScript(
                "Outside the training's batches, persistent workers draw random numbers or keep a count",
                "Turn persistent_workers or dataloader_persistent_workers off",
            )
        if persistent.have_started():
            self._ranks.local[0].entry[_HAS_WORKERS] = True

    @functools.cached_property
    def _names_that_decide(self) -> set[str]:
        return decisions.names_that_decide(self._state.found)

    def _note_hook_collective(self, call: Call) -> None:
        if not self._before_hook:
            self._before_hook = call.place, self._values.summary(), self.decisions()
            self._gradients_at_hook, self._outside_at_hook = self._gradients.sample(), self._state.tensors.watch()

    def _after_update(self) -> None:
        if self._before_hook and self._full_size > 1 and not self._gradients_at_hook.is_unchanged():
            self._refuse(f"A hook changes gradients after a collective, at {self._before_hook[0]}", "Scale the loss")
        self._check_hook()

    def _check_hook(self) -> None:
        """Checks what has changed since a hook's collective. All of it is assumed to depend on the other ranks."""
        if self._before_hook and self._full_size > 1:
            (place, before, decisions), self._before_hook = self._before_hook, None
            changed = values.differences(before, self._values.summary())
            for name in sorted(name for name in changed if name[0] == values.BUFFER):
                label = self._values.label(name)
                self._refuse(f"A hook updates {label} from a collective, at {place}", "Use only the rank's own values")
            if any(self._outside_at_hook()):
                self._refuse(f"A hook updates a tensor from a collective, at {place}", "Use only the rank's own values")
            if decisions != self.decisions():
                self._refuse(
                    f"A hook sets a learning rate or stops training from a collective, at {place}",
                    "Use the step number",
                )
            self._by_rank |= changed
            self._probe.from_others |= changed

    def _refuse(self, cause: str, way_out: str) -> NoReturn:
        """Marks the state dirty, and raises `UnsupportedScript`, so that the job goes back to a checkpoint.

        The last commit may lack what the check has found, so it must not be saved.
        """
        self._replica.begin_change()
        raise UnsupportedScript(cause, way_out)


def _short(value: Any) -> str:
    return f"{zlib.crc32(repr(value).encode()):x}"
