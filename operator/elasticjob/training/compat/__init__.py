"""Holds the library's uses of torch's private functions, so that a new release of torch is checked in one place.

Private attributes that are only read, such as a module's `_buffers`, are used where they are needed, and listed here.
"""

import importlib
from operator import attrgetter

import torch

# By module. Those that only sharded models need are left out, because importing them takes a second.
_NEEDED = {
    "torch": (
        *("_disable_dynamo", "_foreach_copy_", "_foreach_norm"),
        *("_C._current_graph_task_id", "autograd._get_sequence_nr"),
        *("Tensor._version", "Tensor._base", "Tensor._backward_hooks", "Tensor._post_accumulate_grad_hooks"),
    ),
    "torch.distributed.distributed_c10d": (
        *("_get_default_group", "_world.pg_map", "_world.pg_names", "_world.group_count"),
        *("ProcessGroup._get_backend", "ProcessGroup._device_types", "ProcessGroupGloo._get_sequence_number_for_group"),
    ),
    "torch.distributed.utils": ("_sync_params_and_buffers",),
    "torch.nn.parallel": tuple(
        f"DistributedDataParallel.{name}"
        for name in ("_distributed_broadcast_coalesced", "_remove_autograd_hooks", "_sync_buffers")
    ),
    "torch.overrides": ("_get_current_function_mode_stack", "_push_mode", "_pop_mode"),
    "torch.utils._python_dispatch": ("_get_current_dispatch_mode_stack", "_push_mode", "_pop_mode"),
    "torch.utils.data._utils.worker": ("_worker_info",),
}
_OF_A_MODULE = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_backward_hooks", "_backward_pre_hooks")


def problem() -> str | None:
    """Names a private name that this release of torch lacks, or returns None if it has all."""
    for module, paths in _NEEDED.items():
        for path in paths:
            try:
                attrgetter(path)(importlib.import_module(module))
            except (AttributeError, ImportError):
                return f"torch {torch.__version__} has no {module}.{path}"
    lacking = set(_OF_A_MODULE) - vars(torch.nn.Module()).keys()
    return f"torch {torch.__version__} has no torch.nn.Module.{min(lacking)}" if lacking else None
