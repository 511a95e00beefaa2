"""Keeps accelerate up to date. It reads its rank and size once, and keeps them for the life of the process."""

import functools
import sys
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist

from elasticjob.training.data.sampler import Sampler
from elasticjob.training.frameworks.patches import require


def require_names() -> None:
    """Refuses a release of accelerate that lacks a name which the adapter reads or writes."""
    import accelerate
    from accelerate.state import GradientState, PartialState

    release = f"accelerate {accelerate.__version__}"
    require(accelerate.state, ["PartialState._shared_state", "AcceleratorState._shared_state"], release)
    require(PartialState(), ["num_processes", "process_index", "local_process_index", "distributed_type"], release)
    require(GradientState(), ["sync_gradients", "_dataloader_references_ref"], release)


def adopt_world() -> None:
    """Gives the Accelerator that exists the present rank and size, and makes it forget a loop that was broken off."""
    from accelerate.state import AcceleratorState, GradientState, PartialState

    if dist.is_initialized():
        for state in (PartialState, AcceleratorState):
            state._shared_state.update(num_processes=dist.get_world_size(), process_index=dist.get_rank())
    GradientState().__dict__.update(sync_gradients=True, _dataloader_references_ref=[None])


def begin_round(objects: Iterable[Any]) -> None:
    """Lets the function under `@elasticjob.run` make a new Accelerator, and prepare the State's objects again."""
    if "accelerate" not in sys.modules:
        return
    from accelerate.state import AcceleratorState, GradientState

    _adapt_accelerator()
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    for found in objects:
        vars(found).pop("_is_accelerate_prepared", None)
        if forward := vars(found).pop("_original_forward", None):  # mixed precision has wrapped it
            found.forward = forward


@functools.cache
def _adapt_accelerator() -> None:
    """The library's Sampler already shares one global batch out, so accelerate must not allow for the size again."""
    from accelerate import Accelerator
    from accelerate.data_loader import prepare_data_loader

    prepare_scheduler, prepare_loader = Accelerator.prepare_scheduler, Accelerator.prepare_data_loader

    def step_once_a_step(accelerator: Any, scheduler: Any) -> Any:
        prepared = prepare_scheduler(accelerator, scheduler)
        prepared.split_batches = True
        return prepared

    def leave_whole(accelerator: Any, loader: Any, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(loader.batch_sampler, Sampler):
            return prepare_data_loader(loader, accelerator.device, num_processes=1, process_index=0, put_on_device=True)
        return prepare_loader(accelerator, loader, *arguments, **keywords)

    Accelerator.prepare_scheduler, Accelerator.prepare_data_loader = step_once_a_step, leave_whole
