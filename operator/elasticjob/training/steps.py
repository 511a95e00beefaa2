"""Hooks into the optimizers, to know when the replica is dirty and to stop a step after an aborted all-reduce."""

import gc
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from elasticjob.training import scalers
from elasticjob.training.compat import ddp
from elasticjob.training.compat.functions import outside_graphs
from elasticjob.training.errors import Interrupted
from elasticjob.training.finite import FiniteGradients
from elasticjob.training.groups import wrappers
from elasticjob.training.groups.group import Group
from elasticjob.training.groups.verifier import Verifier
from elasticjob.training.model_state import sharding
from elasticjob.training.model_state.replica import Loop, Replica


class StepTracker:
    """Follows the steps of one round through hooks on every optimizer, so that the script need not mark them."""

    def __init__(self, replica: Replica, group: Group | None, finite: FiniteGradients | None = None) -> None:
        """`group` and `finite` are None outside a job."""
        self._replica, self._group, self.finite = replica, group, finite
        self._hooks = ExitStack()
        self._stepped: set[int] = set()
        self._is_ours: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        self._wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self.verifier = Verifier(group)

    @contextmanager
    def watching(self, loop: Loop) -> Iterator[None]:
        """Installs the hooks, and gives the replica that loop, while the script's function runs."""
        with self._hooks as hooks:
            before = outside_graphs(lambda *call: self._before_step(*call))
            hooks.enter_context(register_optimizer_step_pre_hook(before))
            after = outside_graphs(lambda *call: self._after_step(*call))
            hooks.enter_context(register_optimizer_step_post_hook(after))
            hooks.enter_context(register_module_module_registration_hook(self._note_wrapper))
            hooks.enter_context(self.verifier.guarding_ddp())
            hooks.enter_context(wrappers.skipping_needless_broadcasts())
            hooks.enter_context(wrappers.sparing_quantized_weights())
            hooks.enter_context(scalers.watching())
            self._replica.loop = loop
            hooks.callback(setattr, self._replica, "loop", None)
            if self.finite:
                hooks.callback(self.finite.close)
            self.begin_step()
            yield

    def begin_step(self) -> None:
        """Lets each optimizer step again."""
        self._stepped.clear()
        if self.finite:
            self.finite.begin_step()

    def discard(self) -> None:
        """Removes the round's hooks, and those of its DistributedDataParallels."""
        self._hooks.close()  # in case the script's thread was abandoned
        if self._wrappers:
            gc.collect()
        for wrapper in self._wrappers:
            ddp.release(wrapper)

    def undo(self) -> None:
        """Rolls the replica back to its last commit, unless it is dirty."""
        if self.verifier.doubts_parameters:
            self._replica.begin_change()
        scalers.forget_step(self._replica.optimizers())
        self._replica.roll_back()

    def interrupt_if_due(self) -> None:
        """Raises `Interrupted` if no new step may begin, and none is waiting for its commit."""
        if self._group and self._group.scope.is_stopping and not self._replica.dirty:
            raise Interrupted

    def _before_step(self, optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if optimizer not in self._is_ours:
            self._is_ours[optimizer] = self._inspect(optimizer)
        if not self._is_ours[optimizer]:
            return None
        if id(optimizer) in self._stepped:
            raise RuntimeError("The optimizer stepped twice with no state.commit() between. Call it after each step.")
        is_positional = len(arguments) > 1 and callable(arguments[1])  # the first is the optimizer
        if not (closure := arguments[1] if is_positional else keywords.get("closure")):
            self._begin_change(optimizer)
            return None

        def closure_then_change() -> Any:
            """Marks the replica dirty only after the closure, which holds Lightning's forward and backward passes."""
            loss = closure()
            self._begin_change(optimizer)
            return loss

        if is_positional:
            return (arguments[0], closure_then_change, *arguments[2:]), keywords
        return arguments, keywords | {"closure": closure_then_change}

    def _begin_change(self, optimizer: Optimizer) -> None:
        assert self._replica.loop
        self._replica.check_step()
        if self.finite:
            self.finite.begin_check(optimizer)
        self._replica.loop.vote()
        if self.finite:
            self.finite.end_check(optimizer)
        # Dirty first, so that an abort either is seen here or waits for the commit.
        was_dirty = self._replica.dirty
        self._replica.begin_change()
        if self._group and self._group.scope.is_stopping and not was_dirty:
            self._replica.cancel_change()
            raise Interrupted

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_ours.get(optimizer):
            self._replica.begin_change()  # even if it has not called its closure
            self._stepped.add(id(optimizer))

    def _inspect(self, optimizer: Optimizer) -> bool:
        """Whether this optimizer changes the state. A script may have another, such as one that fits a probe."""
        replica = self._replica
        replica.refuse_sharding()  # it may have been sharded in place since
        changed = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if changed & set(map(id, replica.optimized_parameters())):
            return True
        if sharding.kinds_of(optimizer):
            raise RuntimeError(
                f"The sharded {type(optimizer).__name__} is not in the State. Pass it to state.attach()."
            )
        if any(id(parameter) in changed for module in replica.modules() for parameter in module.parameters()):
            raise RuntimeError(f"{type(optimizer).__name__} changes the model, but is not in the State. Pass it too.")
        return False

    def _note_wrapper(self, parent: nn.Module, *_: Any) -> None:
        if isinstance(parent, DistributedDataParallel):
            self._wrappers.add(parent)
