"""Runs Trainer's training step once for each of this process's virtual ranks."""

import copy
import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from accelerate.state import PartialState
from accelerate.utils import send_to_device
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from elasticjob.training.frameworks.patches import replaced
from elasticjob.training.frameworks.restarts import Restarts
from elasticjob.training.frameworks.rounds import Rounds
from elasticjob.training.frameworks.trainer.loop import Loop
from elasticjob.training.frameworks.virtual.passes import Pass
from elasticjob.training.groups.exchange import Message


class _Batches(dict[str, Tensor]):
    """Holds one batch and its token count for each local virtual rank. Trainer sees it as a single batch.

    As a dictionary it has the inputs of them all, for Trainer's own counts of tokens and of operations.
    """

    def __init__(self, batches: list[Any], counts: list[Any], input_name: str) -> None:
        names = [name for name in (input_name, "attention_mask") if isinstance(batches[0].get(name), Tensor)]
        super().__init__({name: torch.cat([batch[name].flatten() for batch in batches]) for name in names})
        self.batches, self.counts = batches, counts


class Steps:
    """Replaces Trainer's `get_batch_samples` and `training_step`, and calls those of the script's class."""

    def __init__(self, trainer: Any, loop: Loop, rounds: Rounds | Restarts, full_size: int) -> None:
        self._trainer, self._loop, self._rounds, self._full_size = trainer, loop, rounds, full_size
        self._get_batch_samples, self._training_step = trainer.get_batch_samples, trainer.training_step
        self._losses: list[Tensor] = []

    @property
    def has_gradients(self) -> bool:
        """Whether some batches have been trained on since the last step."""
        return bool(self._losses)

    def begin_round(self) -> None:
        self._losses = []

    def get_batch_samples(self, items: Iterator[list[Any]], count: int, device: torch.device) -> Any:
        """Returns a step's batches, with the token counts that the loss may be divided by, on all ranks or on each."""
        by_rank = send_to_device(list(zip(*itertools.islice(items, count), strict=True)), device)
        batches = list(itertools.chain.from_iterable(by_rank))
        if not (self._rounds.passes and batches):
            return self._get_batch_samples(iter(batches), count, device)
        each = len(by_rank[0])
        if self._trainer.args.average_tokens_across_devices:
            batches, tokens = self._get_batch_samples(iter(batches), len(batches), device)
            ranks = [(batches[start : start + each], tokens) for start in range(0, len(batches), each)]
        else:
            ranks = [self._get_batch_samples(iter(own), each, device) for own in by_rank]
        counts, name = [tokens for _, tokens in ranks], getattr(self._trainer.model, "main_input_name", "input_ids")
        return [_Batches([own[index] for own, _ in ranks], counts, name) for index in range(each)], None

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Trains on one batch for each local virtual rank, and returns a loss of zero.

        It sums the real losses across ranks itself, because Trainer's sum for each rank would be lost with that rank.
        """
        passes, checks, ends_step = self._rounds.passes, self._rounds.checks, self._trainer.accelerator.sync_gradients
        made: list[tuple[Any, Any]] = []  # each pass's batch and count of tokens

        def one_pass(batch: tuple[Any, Any], virtual: Pass | None = None) -> None:
            made.append(batch)
            with checks.one_pass(virtual):
                loss = self._training_step(model, copy.copy(batch[0]), batch[1])  # it may take keys out
            if not (virtual and virtual.is_padding):
                self._losses.append(loss)

        def repeat(at: int) -> None:
            with self._showing_full_size():
                self._training_step(model, copy.copy(made[at][0]), made[at][1])

        if passes:
            # accelerate leaves `no_sync` out on one process, and DDP would then rebuild its buckets within a step.
            is_accumulating = isinstance(model, DistributedDataParallel) and not ends_step
            with self._showing_full_size(), model.no_sync() if is_accumulating else nullcontext():
                passes.make(list(zip(inputs.batches, inputs.counts, strict=True)), one_pass)
        else:
            one_pass((inputs, num_items_in_batch))
        checks.after_passes(repeat, ends_step)
        self._loop.position.batch += 1
        if ends_step:
            if passes:
                passes.end_step()
            self._rounds.statistics.gather()
            self._rounds.send_with_step(self._loss_message())
        return torch.zeros_like(self._loop.loss)

    @contextmanager
    def _showing_full_size(self) -> Iterator[None]:
        """Gives the TrainingArguments the full size as their world size. `World` does that for the Accelerator."""
        shown = object.__new__(PartialState)
        shown.__dict__ = PartialState._shared_state | {"num_processes": self._full_size}
        with replaced(self._trainer.args, distributed_state=shown):
            yield

    def _loss_message(self) -> Message:
        """Returns this process's part of the step's loss, and adds all parts to the total once they have come.

        It waits for the GPU, as Trainer does next to look for NaN.
        """
        trainer, total, losses, self._losses = self._trainer, self._loop.loss, self._losses, []
        own = torch.stack([loss.reshape(()) for loss in losses]).sum(0, keepdim=True).to("cpu", torch.float32)
        steps = 1 + trainer.state.global_step - trainer._globalstep_last_logged

        def receive(rows: Tensor) -> None:
            loss = float(rows.flatten().clone().view(torch.float32).sum()) / self._full_size
            total.add_(total / steps if trainer.args.logging_nan_inf_filter and not math.isfinite(loss) else loss)

        return Message(own.view(torch.uint8), receive)
