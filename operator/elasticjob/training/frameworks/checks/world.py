"""Intercepts a script's questions about its rank or world size, and its collectives, and can simulate their results.

The patches, called traps here, sit below the functions that scripts call. So it does not matter how a script has
imported those.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from enum import Enum, auto
from traceback import walk_stack
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from elasticjob.training import callers
from elasticjob.training.callers import Call
from elasticjob.training.compat import functions
from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks.patches import do_nothing, replaced_in_class
from elasticjob.training.frameworks.virtual import collectives
from elasticjob.training.groups.threads import undoing

_VARIABLES = {"RANK": "rank", "WORLD_SIZE": "size"}
_COLLECTIVE_WORDS = ("gather", "reduce", "broadcast", "scatter", "Sampler")
_SHARDING = ("torch.distributed.fsdp", "torch.distributed.tensor", "torch.distributed._")


class LoopPhase(Enum):
    """What the training loop is doing."""

    PASS = auto()  # a forward and a backward pass
    EVALUATION = auto()  # also logging and saving
    HOOKS = auto()  # all else


class Simulated(NamedTuple):
    """A simulated process group, in which a pass runs without any other rank."""

    rank: int
    size: int
    offset: float = 0  # of the other ranks' values from this one's; with 0 they are the same


_installed: "list[World]" = []


def evaluating() -> AbstractContextManager[None]:
    """Leaves the script's questions and collectives alone inside the block."""
    return _installed[-1].during(LoopPhase.EVALUATION) if _installed else nullcontext()


def without_collectives(instead: Callable[[], None] = do_nothing) -> AbstractContextManager[None]:
    """Skips this thread's collectives inside the block. Each one except a barrier calls `instead`."""
    thread = threading.get_ident()

    def left_out(name: str) -> Any:
        method = getattr(dist.ProcessGroup, name)

        def leave_out(*arguments: Any, **keywords: Any) -> Any:
            if threading.get_ident() != thread:
                return method(*arguments, **keywords)
            if name != "barrier":
                instead()
            return _imitate(Simulated(dist.get_rank(), dist.get_world_size()), name, *arguments[1:3])

        return leave_out

    return replaced_in_class(dist.ProcessGroup, **{name: left_out(name) for name in collectives.NAMES})


class World:
    """Installs the traps for one training, and records what the script has asked."""

    def __init__(self, full_size: int, on_hook_collective: Callable[[Call], None]) -> None:
        self._full_size, self._on_hook_collective = full_size, on_hook_collective
        self.phase, self.thread = LoopPhase.HOOKS, threading.get_ident()
        self.simulated: Simulated | None = None  # in a probe
        # In a pass below the full size. Its collectives are simulated too, since processes run unequally many passes.
        self.shown: Simulated | None = None
        self.asked: dict[str, str] = {}  # what the script has asked for in its passes, by the place in its code
        self.first_asked: int | None = None  # autograd's sequence number at the pass's first question
        self.has_asked_directly = False  # in this pass, for a rank or a size that no collective needs

    @contextmanager
    def installed(self) -> Iterator[None]:
        group, variables = dist.ProcessGroup, type(os.environ)
        methods = {name: self._trap_question(getattr(group, name), name) for name in ("rank", "size")}
        for name in collectives.NAMES:
            methods[name] = self._trap_collective(getattr(group, name), name)
        with ExitStack() as traps:
            _installed.append(self)
            traps.callback(_installed.pop)
            traps.enter_context(replaced_in_class(group, **methods))
            traps.enter_context(replaced_in_class(variables, __getitem__=self._trap_variable(variables.__getitem__)))
            for name in ("PartialState", "AcceleratorState") if "accelerate" in sys.modules else ():
                kind = getattr(sys.modules["accelerate.state"], name)
                fields = {"num_processes": "size", "process_index": "rank"}
                traps.enter_context(replaced_in_class(kind, **{f: self._trap_field(f, q) for f, q in fields.items()}))
            yield

    @contextmanager
    def during(self, phase: LoopPhase) -> Iterator[None]:
        before, self.phase, self.thread = self.phase, phase, threading.get_ident()
        with undoing(lambda: setattr(self, "phase", before)):
            yield

    @property
    def _is_watching(self) -> bool:
        is_compiling = torch.compiler.is_compiling()
        # On a GPU, the backward pass has threads of its own.
        is_ours = threading.get_ident() == self.thread or functions.is_in_backward()
        return is_ours and not is_compiling and self.phase is not LoopPhase.EVALUATION

    def _answer(self, call: Call | None, question: str, truth: int) -> int:
        """Returns the rank or the size to show the script, and records the question if it comes from a pass.

        A hook gets the full size, which a token count or a schedule needs.
        """
        if call is None:
            return truth
        if self.phase is LoopPhase.HOOKS:
            return self._full_size if question == "size" and not _is_for_a_collective(call) else truth
        if self.simulated:
            return int(getattr(self.simulated, question))
        self.asked.setdefault(call.place, "asks for its rank" if question == "rank" else "asks for the world size")
        self.has_asked_directly = self.has_asked_directly or not _is_for_a_collective(call)
        self._note_question()
        return int(getattr(self.shown, question)) if self.shown else truth

    def _note_question(self) -> None:
        if self.first_asked is None:
            self.first_asked = functions.next_autograd_node()

    def _trap_question(self, method: Any, question: str) -> Any:
        def ask(group: Any) -> int:
            truth: int = method(group)
            if not self._is_watching:
                return truth
            call = callers.script_call()
            is_direct = call and (self.phase is LoopPhase.PASS or call.entry == "get_world_size")
            return self._answer(call, question, truth) if is_direct else truth

        return ask

    def _trap_variable(self, method: Any) -> Any:
        def look_up(variables: Any, name: str) -> Any:
            value = method(variables, name)
            if name not in _VARIABLES or not self._is_watching:
                return value
            return str(self._answer(callers.script_call(), _VARIABLES[name], int(value)))

        return look_up

    def _trap_field(self, name: str, question: str) -> property:
        def read(state: Any) -> Any:
            if name not in vars(state):
                raise AttributeError(name)
            is_partial = vars(state) is sys.modules["accelerate.state"].PartialState._shared_state
            if question == "size" and self.phase is LoopPhase.PASS and not is_partial:
                return self._full_size  # Trainer scales its loss by it. Any `AcceleratorState()` would reset a patch
            truth = vars(state)[name]
            return self._answer(callers.script_call(), question, truth) if self._is_watching else truth

        return property(read, lambda state, value: vars(state).update({name: value}))

    def _trap_collective(self, method: Any, name: str) -> Any:
        def run(group: Any, *arguments: Any, **keywords: Any) -> Any:
            is_watching = self._is_watching
            may_average = (
                name in collectives.SUMS and self.phase is not LoopPhase.PASS and threading.get_ident() == self.thread
            )
            call = callers.script_call() if is_watching or may_average else None
            if may_average:
                self._refuse_kept_size(call)
            if is_watching:
                purpose = _purpose() if self.phase is LoopPhase.PASS else "own"
                if self.simulated and purpose != "sharding":  # which stays real, since all ranks probe together
                    return _imitate(self.simulated, name, *arguments[:2])
                seen = self.shown if call else self.shown and Simulated(dist.get_rank(), dist.get_world_size())
                if call is None and isinstance(purpose, Call):
                    call = purpose  # as from one of transformers' own models
                if call and name != "barrier":
                    self._note_collective(call, name)
                if seen and purpose != "sharding":
                    return _imitate(seen, name, *arguments[:2])
            return method(group, *arguments, **keywords)

        return run

    def _refuse_kept_size(self, call: Call | None) -> None:
        """Refuses a sum over the ranks in code that has stored the world size, if the job is below its full size.

        The script may divide that sum by the full size, which it was shown during its setup.
        """
        if call is None or dist.get_world_size() == self._full_size:
            return
        frame = call.frame
        own = callers.locals_of(frame)
        known = frame.f_globals | getattr(own.get("self"), "__dict__", {}) | own
        for name in (*frame.f_code.co_names, *frame.f_code.co_freevars):
            if "world" in name.lower() and type(known.get(name)) is int and known[name] == self._full_size:
                cause = f"The script sums over the ranks at {call.place}, and keeps their number in {name}"
                raise UnsupportedScript(cause, "Ask for the world size where it is used")

    def _note_collective(self, call: Call, name: str) -> None:
        if self.phase is LoopPhase.HOOKS:
            if name != "broadcast":  # whose result is the same at any size
                self._on_hook_collective(call)
        elif name in collectives.OTHERS or functions.is_in_backward():
            raise UnsupportedScript(
                f"A training step exchanges values with other ranks, at {call.place}", "Use only the rank's own batch"
            )
        else:
            self.asked[call.place] = "has a collective"
            self._note_question()


def _imitate(world: Simulated, name: str, first: Any = None, second: Any = None) -> collectives.Done:
    """Gives a collective the result that it might have in the simulated world."""
    with torch.no_grad():
        if name in collectives.SUMS and (world.offset != 0 or collectives.operation(second) == "SUM"):
            for tensor in filter(lambda tensor: tensor.dtype != torch.bool, first):
                tensor.add_(_of_another_rank(world, tensor), alpha=world.size - 1)
        elif name in collectives.GATHERS and (isinstance(first, Tensor) or first):
            own = second if isinstance(second, Tensor) else second[0]
            slots = first.view(-1, own.numel()) if isinstance(first, Tensor) else first[0]
            for rank, slot in enumerate(slots):
                slot.copy_((own if rank == world.rank else _of_another_rank(world, own)).view_as(slot))
    return collectives.Done()


def _of_another_rank(world: Simulated, tensor: Tensor) -> Tensor:
    """Returns the tensor as another rank might have it. Bytes stay as they are, because they hold a pickled object."""
    if world.offset == 0 or tensor.dtype in (torch.uint8, torch.bool):
        return tensor.clone()
    if not tensor.is_floating_point():
        return tensor + 1
    return tensor * 1.5 + world.offset


def _is_for_a_collective(call: Call) -> bool:
    """Whether the script's innermost functions name a collective or a sampler, which need the true size."""
    for frame, _ in walk_stack(call.frame):
        if callers.is_framework(frame.f_globals.get("__name__") or ""):
            break
        if any(word in name for name in frame.f_code.co_names for word in _COLLECTIVE_WORDS):
            return True
    return any(word in call.entry for word in _COLLECTIVE_WORDS)


def _purpose() -> Literal["sharding", "own"] | Call:
    """Returns "sharding" for FSDP's or DTensor's collective, "own" for DDP's or a logger's, and else its caller."""
    for frame, _ in walk_stack(sys._getframe(2)):
        module = frame.f_globals.get("__name__") or ""
        if module.startswith(_SHARDING):
            return "sharding"
        if module.startswith("torch.nn.parallel") or "logger_connector" in module:
            return "own"
        is_model = frame.f_code.co_name in ("forward", "compute_loss") and not module.startswith("torch.distributed")
        if is_model or not callers.is_framework(module):
            break
    return Call(frame, "")
