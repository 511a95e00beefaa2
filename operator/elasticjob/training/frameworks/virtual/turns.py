"""Runs an evaluation once for each local virtual rank, with the collectives of the full size between them.

Each rank has a thread, and only one runs at a time, until its next collective. The first rank's thread then does one
real collective for them all. Training does not work so, because all ranks' activations would be kept at once.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from traceback import walk_stack
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist
from torch import nn

from elasticjob.training.compat.thread_locals import ThreadLocals
from elasticjob.training.errors import Interrupted, UnsupportedScript
from elasticjob.training.frameworks.patches import replaced_in_class
from elasticjob.training.frameworks.script_state.state import ScriptState
from elasticjob.training.frameworks.virtual import collectives, identity, rng
from elasticjob.training.frameworks.virtual.ranks import VirtualRank, VirtualRanks
from elasticjob.training.groups.threads import undoing
from elasticjob.training.model_state.samples import Sample

Result = TypeVar("Result")
Swaps = list[tuple[Any, dict[str, Any]]]  # namespaces, each with the values that a rank has there in its turns
_Turn = Callable[[], AbstractContextManager[Any]]

_MEETING, _END = "a meeting", "the end"
_UNWINDING_SECONDS = 5


class Training(NamedTuple):
    """What an evaluation needs of the training that it belongs to."""

    ranks: VirtualRanks
    script: ScriptState


_running: dict[int, Training] = {}  # by the id of the framework's trainer
_at_the_end: dict[int, VirtualRank] = {}  # the local ranks, which a later evaluation goes on from


@contextmanager
def within(trainer: Any, training: Training) -> Iterator[None]:
    """Makes that the trainer's training inside the block."""
    _running[id(trainer)] = training
    with undoing(functools.partial(_running.__delitem__, id(trainer))):
        yield
    for rank in training.ranks.local:
        _at_the_end[rank.number] = VirtualRank(rank.number, rank.states_and_values, rank.statistics)
    _at_the_end[dist.get_rank()].statistics = training.ranks.statistics.read()


def training_of(trainer: Any) -> Training | None:
    """Returns that trainer's training, or None if it is not training."""
    return _running.get(id(trainer))


def outside_training(full_size: int, model: nn.Module, script: ScriptState) -> Training:
    """Returns the virtual ranks for an evaluation before or after the training.

    A generator that the script has seeded or used since its training, or before any, is taken to be alike on all.
    """
    ranks, now = VirtualRanks(full_size, dist.get_rank()), rng.read()
    ranks.follow([model], script.values)
    ranks.begin_round([now] * full_size)
    if _at_the_end.keys() == {rank.number for rank in ranks.local}:
        changed = rng.changes(_at_the_end[dist.get_rank()].entry, now)
        for rank in ranks.local:
            rank.entry = _at_the_end[rank.number].entry
            rank.entry.update(changed)
        ranks.values.local = [rank.entry for rank in ranks.local]
        # If they are not equal, the script has loaded a checkpoint.
        if ranks.statistics.are(_at_the_end[dist.get_rank()].statistics):
            for rank in ranks.local[1:]:
                rank.statistics = _at_the_end[rank.number].statistics
    return Training(ranks, script)


class _Request(NamedTuple):
    """Where a rank has stopped: the name of a collective, and its arguments."""

    name: str
    arguments: tuple[Any, ...] = ()


class Turns:
    """One evaluation below the full size."""

    def __init__(self, training: Training, model: nn.Module, is_sharded: bool) -> None:
        self._ranks, self._attributes, self._is_sharded = training.ranks, training.script.attributes, is_sharded
        self._weights = Sample([] if is_sharded else list(model.parameters()))
        self._outside = training.script.tensors
        plain = (module for module in model.modules() if not isinstance(module, nn.modules.batchnorm._NormBase))
        own = {(id(holder), at) for holder, at in map(training.script.values.place_of, self._ranks.values.tracked)}
        saved = ((m._buffers, name) for m in plain for name in m._buffers.keys() - m._non_persistent_buffers_set)
        self._buffers: list[tuple[Any, str]] = [(holder, at) for holder, at in saved if (id(holder), at) not in own]
        self._first, self._others = threading.get_ident(), dict[int | None, _Other]()
        self._as_first, self._until_joined = ExitStack(), ExitStack()
        self._is_exchanging = self._has_joined = False

    def run(self, work: Callable[[VirtualRank], Result], own: Callable[[VirtualRank], Swaps]) -> Result:
        """Calls `work` for each local rank, and returns the first one's result. `own` is asked about the others."""
        ranks = self._ranks
        first, *others = ranks.local
        if self._is_sharded and len(ranks.local) * dist.get_world_size() < ranks.full_size:
            # Each forward pass has collectives, so this process repeats one rank, whose values are left out.
            others.append(first.kept.setdefault(Turns, VirtualRank(first.number, {})))
            others[-1].entry = dict(first.entry)
        with self._until_joined as stack:
            stack.enter_context(undoing(self._abandon))
            for rank in others:
                other = _Other(functools.partial(work, rank), self._turn_of(rank, own(rank)))
                self._others[other.thread.ident] = other
            traps = {name: self._trap(name) for name in collectives.NAMES}
            stack.enter_context(replaced_in_class(dist.ProcessGroup, **traps))
            with self._as_first:
                self._begin_turn()
                result = work(first)
                self.join()
        return result

    def meet(self) -> None:
        """Waits until all local ranks have come to this call."""
        self._stop_at(_Request(_MEETING))

    def join(self) -> None:
        """Lets the other ranks end. The first goes on alone, with the true size and real collectives."""
        if not self._has_joined:
            self._as_first.close()
            self._let_others_reach(_END)
            self._has_joined = True
            self._until_joined.close()

    def _begin_turn(self) -> None:
        first = self._ranks.local[0]
        self._as_first.enter_context(self._ranks.drawing(first, is_for_training=False))
        self._as_first.enter_context(self._ranks.shown(first))

    def _turn_of(self, rank: VirtualRank, own: Swaps) -> _Turn:
        ranks, attributes, to_own = self._ranks, self._attributes, self._attributes.remember()

        @contextmanager
        def turn() -> Iterator[None]:
            nonlocal to_own
            to_first = attributes.remember()
            statistics = None if rank.statistics is None else ranks.statistics.read()
            ranks.values.record(ranks.local[0].entry)
            to_own()
            ranks.statistics.write(rank.statistics)
            ranks.values.write(rank.entry)
            try:
                with ranks.drawing(rank, is_for_training=False), ranks.shown(rank), ExitStack() as stack:
                    for space, values in own:
                        stack.enter_context(identity.swapping(space, values))
                    yield
            finally:
                ranks.values.record(rank.entry)
                to_own = attributes.remember()
                to_first()
                ranks.statistics.write(statistics)
                ranks.values.write(ranks.local[0].entry)

        return turn

    def _trap(self, name: str) -> Any:
        method = getattr(dist.ProcessGroup, name)

        def collective(group: Any, *arguments: Any, **keywords: Any) -> Any:
            is_a_rank = (thread := threading.get_ident()) == self._first or thread in self._others
            if not is_a_rank or self._is_exchanging or identity.is_for_sharding():
                return method(group, *arguments, **keywords)
            if group is not dist.group.WORLD or name not in collectives.KNOWN or (self._is_sharded and _is_in_fsdp()):
                raise UnsupportedScript(f"An evaluation calls {name} where that can't be done for several ranks")
            self._stop_at(_Request(name, (*arguments, *keywords.values())))
            return collectives.Done()

        return collective

    def _stop_at(self, request: _Request) -> None:
        if other := self._others.get(threading.get_ident()):
            other.stop_at(request)
            return
        self._as_first.close()
        requests = [request, *self._let_others_reach(request.name)]
        if request.name != _MEETING:
            self._is_exchanging = True
            try:
                calls = [found.arguments for found in requests]
                collectives.KNOWN[request.name](calls, len(self._ranks.local), self._ranks.full_size)
            finally:
                self._is_exchanging = False
        self._begin_turn()

    def _let_others_reach(self, name: str) -> list[_Request]:
        requests = []
        for other in self._others.values():
            self._weights.take()
            outside, versions = self._outside.watch(), self._versions()
            requests.append(other.take_turn())
            if not self._weights.is_unchanged() or any(outside()) or versions != self._versions():
                raise UnsupportedScript("An evaluation changes a tensor, which the ranks of a process would share")
            if requests[-1].name != name:
                raise UnsupportedScript(
                    f"In an evaluation, one rank comes to {name} and another to {requests[-1].name}"
                )
        return requests

    def _versions(self) -> list[tuple[int, int]]:
        buffers = (holder[name] for holder, name in self._buffers if holder[name] is not None)
        return [(id(buffer), 0 if buffer.is_inference() else buffer._version) for buffer in buffers]

    def _abandon(self) -> None:
        for other in self._others.values():
            other.abandon()


class _Other:
    """The thread of a rank other than the first."""

    def __init__(self, work: Callable[[], Any], turn: _Turn) -> None:
        self._work, self._turn, self._settings, self._in_turn = work, turn, ThreadLocals(), ExitStack()
        self._may_go, self._has_stopped = threading.Semaphore(0), threading.Semaphore(0)
        self._request, self._is_abandoned = _Request(""), False
        self._error: BaseException | None = None
        self.thread = threading.Thread(target=self._run, name="elasticjob-rank", daemon=True)
        self.thread.start()

    def take_turn(self) -> _Request:
        """Lets it run until it stops, and returns where."""
        self._may_go.release()
        self._has_stopped.acquire()
        if error := self._error:
            self._error = None
            raise error
        return self._request

    def stop_at(self, request: _Request) -> None:
        if self._is_abandoned:
            raise Interrupted
        self._in_turn.close()
        self._request = request
        self._has_stopped.release()
        self._wait()

    def abandon(self) -> None:
        """Unwinds it, so that nothing of a broken-off evaluation goes on into the next round."""
        self._is_abandoned = True
        self._may_go.release()
        self.thread.join(_UNWINDING_SECONDS)

    def _wait(self) -> None:
        self._may_go.acquire()
        self._in_turn.enter_context(self._turn())
        if self._is_abandoned:
            raise Interrupted

    def _run(self) -> None:
        try:
            with self._settings.applied(), self._in_turn:
                self._wait()
                self._work()
        except BaseException as error:
            self._error = error
        self._request = _Request(_END)
        self._has_stopped.release()


def _is_in_fsdp() -> bool:
    """Whether a forward pass of FSDP's is under way, which another rank can't enter meanwhile."""
    return any("distributed.fsdp" in frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe()))
