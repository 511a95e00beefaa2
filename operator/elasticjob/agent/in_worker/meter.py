"""Counts a script's steps, and times the parts of each, without the script's help.

All ranks' steps take equally long, because each waits for the slowest. What tells them apart is how much of a step is
that waiting. This module is loaded before torch, so each method is given the module that it watches.
"""

import functools
import itertools
import math
import os
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from threading import get_ident
from time import monotonic
from typing import Any

from elasticjob.agent.in_worker import callers, shared
from elasticjob.agent.in_worker.batch_counter import BatchCounter
from elasticjob.agent.in_worker.losses import Losses

_STEPS_TO_MEET_ALL = 20  # as in a GAN, whose optimizers take turns
_FSDP = "/torch/distributed/fsdp/"


class Meter:
    """Adds up one step's waiting, loading and samples, and shares them with the agent when an optimizer steps."""

    def __init__(self, numbers: "memoryview[float]", on_first_step: Callable[[], None]) -> None:
        self._numbers, self._on_first_step = numbers, on_first_step
        self._began_at, self._waiting, self._loading, self._samples = monotonic(), 0.0, 0.0, 0
        self._waits_on_gpu: deque[tuple[Any, Any]] = deque(maxlen=4096)  # pairs of CUDA events
        self._is_after_backward = False  # then the wait for the gradients is being timed
        self._began_empty: dict[int, bool] = {}  # by the id of each optimizer, as are these
        self._counted: set[int] = set()
        self._open_step: int | None = None  # a subclass's step may call its base class's, which has the hooks too
        self._batches, self.losses = BatchCounter(), Losses(numbers, _has_passed)

    def watch_optimizers(self, optimizers: Any) -> None:
        def outside_graphs(hook: Callable[..., None]) -> Any:
            """Wraps a hook so that Dynamo does not trace it, since a script may compile its whole step."""
            return sys.modules["torch"]._disable_dynamo(lambda optimizer, *_: hook(optimizer))

        optimizers.register_optimizer_step_pre_hook(outside_graphs(self._before_step))
        optimizers.register_optimizer_step_post_hook(outside_graphs(self._after_step))

    def watch_collectives(self, dist: Any) -> None:
        """Times the script's own collectives, and DistributedDataParallel's broadcast of buffers."""
        if not dist.is_available():
            return
        wait_untimed, broadcast = dist.Work.wait, dist._broadcast_coalesced

        def wait(work: Any, *arguments: Any, **keywords: Any) -> Any:  # pybind looks for this very name
            end = self._begin_wait()
            result = wait_untimed(work, *arguments, **keywords)
            end()
            return result

        def timed_broadcast(group: Any, tensors: Any, *arguments: Any, **keywords: Any) -> None:
            end = self._begin_wait(tensors[0].device if tensors else None)
            broadcast(group, tensors, *arguments, **keywords)
            end()

        dist.Work.wait, dist._broadcast_coalesced = wait, _unless_compiling(timed_broadcast, broadcast)

    def watch_backward(self, autograd: Any) -> None:
        """Times the wait for the gradients' reduction, which is a callback that runs when a backward pass has ended.

        Ours is queued as the pass begins, and so runs before that one.
        """
        backward, queue = autograd.backward, autograd.Variable._execution_engine.queue_callback

        def timed_backward(tensors: Any, *arguments: Any, **keywords: Any) -> Any:
            self._batches.note_backward()
            self.losses.note(tensors)
            if getattr(tensors, "grad_fn", None) is None or _compiles_backward():
                return backward(tensors, *arguments, **keywords)
            ends: list[Callable[[], None]] = []
            device = tensors.device

            def begin() -> None:
                self._is_after_backward = True
                ends.append(self._begin_wait(device))

            try:
                with tensors.grad_fn.register_prehook(lambda _: queue(begin)):
                    result = backward(tensors, *arguments, **keywords)
            finally:
                self._is_after_backward = False
            for end in ends:
                end()
            return result

        autograd.backward = _unless_compiling(timed_backward, backward)

    def watch_fsdp(self, _: Any) -> None:
        """Times FSDP's waits for its weights on a GPU, where one stream waits for another and the CPU goes on."""
        cuda = sys.modules["torch"].cuda
        wait_untimed = cuda.Stream.wait_event

        def wait_event(stream: Any, event: Any) -> Any:
            frames = itertools.islice(traceback.walk_stack(sys._getframe(1)), 3)  # it may have called `wait_stream`
            if self._is_after_backward or not any(_FSDP in frame.f_code.co_filename for frame, _ in frames):
                return wait_untimed(stream, event)
            is_default = stream == cuda.default_stream(stream.device) == cuda.current_stream(stream.device)
            end = self._begin_wait(stream.device) if is_default else None
            wait_untimed(stream, event)
            return end and end()

        cuda.Stream.wait_event = _unless_compiling(wait_event, wait_untimed)

    def watch_loaders(self, loaders: Any) -> None:
        iterator = loaders._BaseDataLoaderIter
        next_batch, next_index = iterator.__next__, iterator._next_index

        def timed_next(batches: Any) -> Any:
            began_at = monotonic()
            try:
                batch = next_batch(batches)
            except StopIteration:
                self._batches.note_end(batches)
                raise
            self._loading += monotonic() - began_at
            self._batches.note_batch(batches)
            self._numbers[shared.BATCHES] += 1
            return batch

        def counted_index(batches: Any) -> Any:
            index = next_index(batches)
            self._samples += len(index) if isinstance(index, list) else 1
            self._batches.note_index(batches, index)
            return index

        iterator.__next__, iterator._next_index = _unless_compiling(timed_next, next_batch), counted_index

    def watch_sampler(self, samplers: Any) -> None:
        """Counts the samples from the library's Sampler.

        Its shares are unequal, and it may be used with no DataLoader.
        """
        shares = samplers.Sampler.__iter__

        def counted_shares(sampler: Any) -> Iterator[list[int]]:
            self._batches.note_library(sampler)
            for share in shares(sampler):
                self._samples += len(share)
                yield share

        samplers.Sampler.__iter__ = counted_shares

    def watch_stream(self, streams: Any) -> None:
        """Counts the samples from the library's Stream, which also gives ranks unequal shares."""
        micro_batches = streams.Stream._micro_batches

        def counted_batches(stream: Any, batches: list[list[Any]], *rest: Any) -> Any:
            self._samples += sum(map(len, batches))
            self._batches.note_library(stream)
            return micro_batches(stream, batches, *rest)

        streams.Stream._micro_batches = counted_batches

    def _begin_wait(self, device: Any = None) -> Callable[[], None]:
        """Starts timing a wait, and returns the function that stops it.

        The CPU does not block on NCCL, so on a GPU the wait is timed with CUDA events.
        """
        began_at, cuda = monotonic(), sys.modules["torch"].cuda

        def end_on_cpu() -> None:
            if get_ident() == self._numbers[shared.THREAD]:  # a background checkpoint does not delay the step
                self._waiting += monotonic() - began_at

        if device is None or device.type != "cuda":
            return end_on_cpu
        with cuda.device(device):  # the script may never have made it the current one
            if cuda.is_current_stream_capturing():
                return end_on_cpu
            stream = cuda.current_stream()

        def mark() -> Any:
            return stream.record_event(cuda.Event(enable_timing=True))

        began = mark()
        return lambda: self._waits_on_gpu.append((began, mark()))

    def _before_step(self, optimizer: Any) -> None:
        self._open_step = id(optimizer)
        if id(optimizer) not in self._counted:
            self._began_empty[id(optimizer)] = not getattr(optimizer, "state", None)

    def _count_earlier_steps(self, optimizer: Any) -> None:
        """Adds the steps that an optimizer took before this process to `RESUMED_FROM`, at its first step here.

        An optimizer that starts late belongs to another training phase, so the total becomes NaN.
        """
        numbers, began_empty = self._numbers, self._began_empty.pop(id(optimizer), False)
        self._counted.add(id(optimizer))
        is_late = numbers[shared.STEPS] > _STEPS_TO_MEET_ALL
        numbers[shared.RESUMED_FROM] += math.nan if is_late else earlier_steps(optimizer, began_empty)

    def _after_step(self, optimizer: Any) -> None:
        numbers, now, waits = self._numbers, monotonic(), self._waits_on_gpu
        is_innermost, self._open_step = self._open_step == id(optimizer), None
        if not is_innermost:
            return
        if id(optimizer) not in self._counted:
            if callers.is_making_room_for_a_checkpoint():
                return
            self._count_earlier_steps(optimizer)
        if not numbers[shared.STEPS]:
            self._on_first_step()
        while waits and _has_passed(waits[0][1]):
            began, ended = waits.popleft()
            self._waiting += began.elapsed_time(ended) / 1000
        self.losses.end_step(now)
        batch = self._batches.end_step(optimizer)
        fields = now, now - self._began_at, self._waiting, self._loading, self._samples, batch
        for place, value in enumerate(fields, start=shared.place_of(int(numbers[shared.STEPS]))):
            numbers[place] = value
        self._began_at, self._waiting, self._loading, self._samples = now, 0.0, 0.0, 0
        numbers[shared.PROCESS], numbers[shared.THREAD] = os.getpid(), get_ident()
        numbers[shared.STEPS] += 1


def earlier_steps(optimizer: Any, began_empty: bool) -> float:
    """Returns how many steps an optimizer had taken before its latest one, or NaN if its state does not show that."""
    with suppress(AttributeError, TypeError, ValueError, RuntimeError):  # it may keep anything under that name
        states = [*optimizer.state.values(), *optimizer.param_groups]
        if counts := [float(state["step"]) for state in states if "step" in state]:
            return max(0.0, max(counts) - 1)
        if began_empty and optimizer.state:  # as SGD with momentum, which has no count
            return 0
    return math.nan


def _has_passed(event: Any) -> bool:
    """Whether the GPU has reached that event. False during graph capture, when events must not be queried."""
    cuda = sys.modules["torch"].cuda
    with cuda.device(event.device):
        return not cuda.is_current_stream_capturing() and bool(event.query())


def _compiles_backward() -> bool:
    """Whether compiled autograd is enabled. It would trace a hook on the graph."""
    return getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False)


def _unless_compiling(timed: Callable[..., Any], untimed: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that calls `timed`, or `untimed` under `torch.compile`, which would trace it and warn."""

    @functools.wraps(untimed)
    def either(*arguments: Any, **keywords: Any) -> Any:
        return (untimed if sys.modules["torch"].compiler.is_compiling() else timed)(*arguments, **keywords)

    return either
