"""Makes Trainer's losses match the full size's. A loss may depend on all ranks' tokens, and on the world size."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, PartialState
from transformers.trainer_utils import has_length

from elasticjob.training.frameworks.patches import replaced


@contextmanager
def showing_full_size(trainer: Any, full_size: int) -> Iterator[None]:
    """Makes Trainer see the full size as its world size. accelerate's collectives still use the real one."""
    shown = object.__new__(PartialState)
    shown.__dict__ = PartialState._shared_state | {"num_processes": full_size}
    with replaced(trainer.args, distributed_state=shown), replaced(AcceleratorState(), num_processes=full_size):
        yield


@contextmanager
def evaluating_as_at_full_size(trainer: Any, full_size: int) -> Iterator[None]:
    """Computes `eval_loss` as at the full size. A jump at a resize would affect the best model and early stopping."""
    evaluation_loop, compute_loss = trainer.evaluation_loop, trainer.compute_loss

    def compute_at_full_size(*arguments: Any, **keywords: Any) -> Any:
        with showing_full_size(trainer, full_size):
            return compute_loss(*arguments, **keywords)

    def loop_with_full_size_tokens(loader: Any, *arguments: Any, **keywords: Any) -> Any:
        is_affected = trainer.args.world_size != full_size and trainer.args.average_tokens_across_devices
        if not (is_affected and has_length(loader) and (counts := _tokens_of_each_batch(trainer, loader))):
            return evaluation_loop(loader, *arguments, **keywords)
        totals = iter(_totals(counts, full_size)[dist.get_rank() :: dist.get_world_size()])

        def next_total(_: Any, device: torch.device) -> torch.Tensor:
            return torch.tensor(next(totals), device=device)

        with replaced(trainer, compute_loss=compute_at_full_size, _get_num_items_in_batch=next_total):
            return evaluation_loop(loader, *arguments, **keywords)

    with replaced(trainer, evaluation_loop=loop_with_full_size_tokens):
        yield


def _tokens_of_each_batch(trainer: Any, loader: Any) -> list[int]:
    """Returns the token counts of all ranks' batches in dataset order, or [] if the loss does not count tokens."""
    with replaced(trainer.args, average_tokens_across_devices=False):
        found = (trainer._get_num_items_in_batch([batch], "cpu") for batch in loader)
        own = torch.tensor([int(count) for count in itertools.takewhile(lambda count: count is not None, found)])
    if not len(own):
        return []
    rows = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(rows, own)
    return list(torch.stack(rows, dim=1).flatten().tolist())


def _totals(counts: list[int], full_size: int) -> list[int]:
    """Returns, for each batch, the tokens of its global batch at the full size. The last is padded from the start."""
    starts = (place - place % full_size for place in range(len(counts)))
    return [sum(counts[(start + rank) % len(counts)] for rank in range(full_size)) for start in starts]
