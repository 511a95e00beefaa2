"""Updates accelerate's rank and world size, which it reads once and keeps for the life of the process."""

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
    """Gives the existing Accelerator the current rank and world size, and resets an interrupted loop's state."""
    from accelerate.state import AcceleratorState, GradientState, PartialState

    if dist.is_initialized():
        for state in (PartialState, AcceleratorState):
            state._shared_state.update(num_processes=dist.get_world_size(), process_index=dist.get_rank())
    GradientState().__dict__.update(sync_gradients=True, _dataloader_references_ref=[None])


def forget_step(optimizer: Any) -> None:
    """Clears a flag that an interrupted float16 step leaves set. A skipped step would else advance the scheduler."""
    optimizer._accelerate_step_called = False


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
    """Stops accelerate from adjusting loaders and schedulers for the world size, which the Sampler already handles."""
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
