"""Decides when a pass is probed, and up to which step a run is known to be exact."""

import functools
import math
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from elasticjob.protocol import causes
from elasticjob.training.compat import functions
from elasticjob.training.frameworks.checks import graphs
from elasticjob.training.frameworks.checks.probe import Probe
from elasticjob.training.frameworks.checks.world import World
from elasticjob.training.frameworks.patches import do_nothing, replaced
from elasticjob.training.frameworks.script_state.values import Name, Values
from elasticjob.training.model_state import generators
from elasticjob.training.model_state.replica import Replica

SHARE_OF_TIME = 0.002  # of training time, for the checks that run only on a timer
_MOST_GRAPH_SIZES = 64  # a mixture of experts has many

Decisions = Callable[[], Any]  # returns the learning rates, and whether training is to stop


class Dependence(NamedTuple):
    """What a probe has found."""

    cause: str
    exact_until: int | None  # the last step whose checkpoint can be kept, or None if all so far are exact


class Probing:
    """Probes one training's passes if they ask about other ranks, or if some values differ by rank."""

    def __init__(
        self, probe: Probe, world: World, values: Values, replica: Replica, by_rank: set[Name], decisions: Decisions
    ) -> None:
        """`by_rank` names the values that differ by rank. The caller and the probes both add to it."""
        self._decisions = decisions
        self._probe, self._world, self._values, self._replica, self._by_rank = probe, world, values, replica, by_rank
        self._graph_sizes: set[int] = set()  # of the passes so far, in autograd's nodes
        self._cleared: set[Hashable] = {()}  # the signatures in which a probe has found nothing
        self._probed: tuple[Any, ...] = ()  # what the last probe has covered
        self._probe_at = math.inf
        self._exact_until: int | None = None  # it is None until this process has taken a step
        self.begin_round(is_full=True)

    def begin_round(self, is_full: bool) -> None:
        self._is_full = is_full
        self._signatures: list[Hashable | None] = []  # of each pass since `after_passes`
        self._is_in_doubt = False  # one of those may hide a dependence, even if its signature is cleared
        self._go_back: Callable[[], None] = do_nothing  # restores the state from before those passes

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        """Records the size and the signature of a pass's autograd graph. A new one calls for a probe."""
        first_node = functions.next_autograd_node()
        if self._is_full:
            yield
        else:
            with self._noting_signature():
                yield
        if len(self._graph_sizes) < _MOST_GRAPH_SIZES:
            self._graph_sizes.add(functions.next_autograd_node() - first_node)

    def after_passes(self, repeat: Callable[[int], Any]) -> Dependence | None:
        """Probes if that is needed, and returns what it finds. `repeat(i)` runs this process's i-th pass again.

        Each pass is probed unless its graph shows that it is exact. Anything new calls for a thorough probe, and so
        does the timer.
        """
        signatures, self._signatures, step, started = self._signatures, [], self._replica.step, time.monotonic()
        is_in_doubt, self._is_in_doubt = self._is_in_doubt, False
        new = [place for place, signature in enumerate(signatures) if is_in_doubt or signature not in self._cleared]
        is_time = not self._is_full and (step + 1 == self._replica.total or started >= self._probe_at)
        has_cause = bool(self._world.asked or self._by_rank)
        is_thorough = is_time or self._probed != self._to_probe() or not {*signatures} <= {None, *self._cleared}
        if self._probe.any_rank(has_cause and (bool(new) or is_thorough)):
            places = [0] if self._probe.is_sharded else new or [0]  # other ranks may not have a further pass
            if cause := self._find_dependence([functools.partial(repeat, place) for place in places], is_thorough):
                return Dependence(cause, self._last_exact_step())
            self._cleared |= {signatures[place] for place in places if place in new} - {None}
            if is_thorough:
                self._probed, self._probe_at = self._to_probe(), started + (time.monotonic() - started) / SHARE_OF_TIME
            self._exact_until = step
        elif self._is_full or not has_cause:
            self._exact_until = step
        return None

    @contextmanager
    def _noting_signature(self) -> Iterator[None]:
        world, backward, found = self._world, torch.autograd.backward, list[Hashable | None]()

        def note_and_pass_on(loss: Any, *arguments: Any, **keywords: Any) -> None:
            if world.first_asked is not None:
                found.append(graphs.signature(loss, world.first_asked) if isinstance(loss, torch.Tensor) else None)
            with replaced(torch.autograd, backward=backward):  # activation checkpointing may call it again
                backward(loss, *arguments, **keywords)

        if world.asked and not self._signatures:
            self._go_back = self._remember()
        world.first_asked, world.has_asked_directly = None, False
        with replaced(torch.autograd, backward=note_and_pass_on):
            yield
        self._signatures.append(next(iter(found), ()))
        self._is_in_doubt |= world.first_asked is not None and self._probe.backward_code.is_found
        self._is_in_doubt |= bool(found) and world.has_asked_directly and dist.get_world_size() == 1  # a factor of 1

    def _to_probe(self) -> tuple[Any, ...]:
        """Returns a key whose change calls for another probe, since a loss may gain a term as training goes on.

        It changes when the script asks something new, when its graph changes, and when the step number doubles.
        """
        counts = len(self._world.asked), len(self._by_rank), len(self._graph_sizes)
        return *counts, self._probe.backward_code.is_found, (self._replica.step + 1).bit_length()

    def _find_dependence(self, passes: list[Callable[[], Any]], is_thorough: bool) -> str | None:
        """Probes from the state that the passes began with, since a term may depend on a counter or on chance."""
        go_forward, go_back, self._go_back = self._remember(), self._go_back, do_nothing
        go_back()
        decided = self._decisions()
        try:
            found = (self._probe.find_dependence(repeat, self._by_rank, is_thorough) for repeat in passes)
            dependence = next(filter(None, found), None)
        except (Exception, SystemExit) as error:
            if isinstance(error, Exception) and causes.is_communication_error(error):
                raise
            dependence = f"It fails with {type(error).__name__} when its pass is repeated as on other ranks"
        if decided != self._decisions():  # the refusal undoes that, with the rest of the step
            dependence = "It sets a learning rate or stops training when its pass is repeated as on other ranks"
        go_forward()
        asked = sorted(self._world.asked.items(), key=lambda item: "collective" not in item[1])
        return f"A training step {asked[0][1]}, at {asked[0][0]}. {dependence}" if dependence and asked else dependence

    def _last_exact_step(self) -> int | None:
        step, known = self._replica.step, self._exact_until
        if (-1 if known is None else known) >= step - 1 and not self._by_rank:
            return None
        # A process that has just joined knows only that the others have probed as the step's number doubled.
        return (1 << step.bit_length()) // 2 if known is None else known + 1

    def _remember(self) -> Callable[[], None]:
        values_back, rows = self._values.remember(), generators.read_all()

        def go_back() -> None:
            values_back()
            generators.write(rows)

        return go_back
