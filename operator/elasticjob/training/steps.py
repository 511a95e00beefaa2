"""Watches the script's optimizers, to know when the replica is dirty and to keep them off an aborted reduction."""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from elasticjob.training.errors import Interrupted
from elasticjob.training.groups.group import Group
from elasticjob.training.model_state import sharding
from elasticjob.training.model_state.replica import Replica


class StepTracker:
    """Follows the steps of one round through hooks on every optimizer, so that the script need not mark them."""

    def __init__(self, replica: Replica, group: Group | None) -> None:
        self._replica, self._group = replica, group
        self._hooks = ExitStack()
        self._stepped: set[int] = set()
        self._is_ours: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        self._wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._wrapped_on_gpu = self._has_reduced = False

    @contextmanager
    def watching(self, on_commit: Callable[[], None]) -> Iterator[None]:
        """Installs the hooks, and makes `state.commit()` call `on_commit`, while the script's function runs."""
        replica = self._replica

        def detach() -> None:
            replica.on_commit, replica.interrupt_if_due = None, lambda: None

        with self._hooks as hooks:
            hooks.enter_context(register_optimizer_step_pre_hook(self._before_step))
            hooks.enter_context(register_optimizer_step_post_hook(self._after_step))
            hooks.enter_context(register_module_module_registration_hook(self._note_wrapper))
            replica.on_commit, replica.interrupt_if_due = on_commit, self._interrupt_if_due
            hooks.callback(detach)
            yield

    def commit(self) -> None:
        """Ends a step: the replica is whole again, and one step further."""
        replica = self._replica
        if replica.total is not None and replica.step >= replica.total:
            raise RuntimeError(f"state.commit() was called more often than the Sampler has steps ({replica.total}).")
        if not self._stepped and self.may_have_garbage():
            replica.dirty = True  # a GradScaler may have skipped the step because of garbage
            raise Interrupted
        self._stepped.clear()
        replica.mark_committed()
        replica.step += 1

    def may_have_garbage(self) -> bool:
        """Whether a GPU's tensors may hold the result of an aborted collective.

        An aborted NCCL collective raises nothing, and the CPU runs ahead of it. So this waits for the GPU.
        """
        if self._group is None or not torch.cuda.is_initialized():
            return False
        torch.cuda.current_stream().synchronize()
        return self._group.severed

    def discard(self) -> None:
        """Removes the round's hooks. An old DistributedDataParallel would go on reducing in a group that is gone."""
        self._hooks.close()  # if the script's thread was left behind
        if self._wrappers:
            gc.collect()
        for wrapper in self._wrappers:
            if hasattr(wrapper, "reducer"):
                wrapper._remove_autograd_hooks()

    @property
    def may_have_garbled_parameters(self) -> bool:
        """Whether DistributedDataParallel's first broadcast may have been aborted. NCCL then still overwrites them."""
        return self._wrapped_on_gpu and not self._has_reduced

    def _interrupt_if_due(self) -> None:
        if self._group and self._group.aborted.is_set() and not self._replica.dirty:
            raise Interrupted

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer not in self._is_ours:
            self._is_ours[optimizer] = self._inspect(optimizer)
        if not self._is_ours[optimizer]:
            return
        if id(optimizer) in self._stepped:
            raise RuntimeError("The optimizer stepped twice with no state.commit() between. Call it after each step.")
        if self.may_have_garbage():
            raise Interrupted
        # Dirty first, so that an abort either is seen here or waits for the commit.
        was_dirty, self._replica.dirty, self._has_reduced = self._replica.dirty, True, True
        if self._group and self._group.aborted.is_set() and not was_dirty:
            self._replica.dirty = False
            raise Interrupted

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_ours.get(optimizer):
            self._stepped.add(id(optimizer))

    def _inspect(self, optimizer: Optimizer) -> bool:
        """Whether this optimizer changes the state. A script may have another, such as one that fits a probe."""
        replica = self._replica
        for name, part in replica.parts.items():
            sharding.refuse(name, part)  # it may have been sharded in place since
        changed = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if changed & set(map(id, replica.optimized_parameters())):
            return True
        if any(id(parameter) in changed for module in replica.modules() for parameter in module.parameters()):
            sharding.refuse("The optimizer", optimizer)
            raise RuntimeError(f"{type(optimizer).__name__} changes the model, but is not in the State. Pass it too.")
        return False

    def _note_wrapper(self, parent: nn.Module, *_: Any) -> None:
        if isinstance(parent, DistributedDataParallel):
            self._wrappers.add(parent)
            self._wrapped_on_gpu, self._has_reduced = torch.cuda.is_initialized(), False
