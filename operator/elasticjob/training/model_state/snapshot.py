"""Saves at each commit what can change before `optimizer.step()`, so that an interrupted step can be undone.

Parameters and optimizer moments are too large to copy. `optimizer.step()` makes the replica dirty, and so does any
other change that a sample of the parameters reveals.
"""

import copy
from collections import deque
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from elasticjob.training.compat import functions
from elasticjob.training.model_state import optimizers, quantized, sharding, trees
from elasticjob.training.model_state.parts import as_given, is_like, refill
from elasticjob.training.model_state.samples import Sample

MOST_BYTES_COPIED = 1 << 20  # of one tensor or one object; a larger one is only watched for changes
_IMMUTABLE = (int, float, bool, str, bytes, type(None))


class RollbackPoint:
    """What is needed to roll back to the latest commit. Each round has its own."""

    def __init__(self, parts: dict[str, Any], objects: Collection[Any]) -> None:
        self._parts = parts
        self._modules = [module for root in objects if isinstance(root, nn.Module) for module in root.modules()]
        self._optimizers = [found for found in objects if sharding.is_optimizer(found)]
        self._others = [o for o in objects if not (isinstance(o, nn.Module) or sharding.is_optimizer(o))]
        optimized = [p for optimizer in self._optimizers for group in optimizer.param_groups for p in group["params"]]
        by_model = [list(root.parameters()) for root in objects if isinstance(root, nn.Module)]
        self._parameter_samples = list(map(Sample, by_model or [optimized]))
        # Whatever refers to one of these must still do so after an undo, and not to a copy.
        self._left_alone = {id(found): found for found in (*map(as_given, objects), *self._modules, *optimized)}
        self._buffer_copies: list[Tensor] = []
        self.take()

    def take(self) -> None:
        self._undoings: list[Callable[[], object]] = []
        self._watched: list[tuple[Tensor, int]] = []
        self._modes = [module.training for module in self._modules]
        self._remember(self._parts)
        for group in (group for optimizer in self._optimizers for group in optimizer.param_groups):
            settings = {name: value if name == "params" else self._remember(value) for name, value in group.items()}
            self._undoings.append(partial(refill, group, settings))
        self.state_dicts = {id(found): self._copy_of(found.state_dict()) for found in self._others}
        self._undoings += [partial(self._load, found, self.state_dicts[id(found)]) for found in self._others]
        self._copy_buffers()
        # Quantized weights are only sampled, like parameters, because DDP's first broadcast counts as a change.
        watched = [tensor for tensor, _ in self._watched], [weight for *_, weight in self._weights]
        self._samples = [*self._parameter_samples, *map(Sample, watched)]
        for sample in self._samples:
            sample.take()

    def undo(self) -> bool:
        """Restores the snapshot. Returns False if something has changed that was too large to copy."""
        is_whole = all(tensor._version == version for tensor, version in self._watched)
        is_whole &= all(sample.is_unchanged() for sample in self._samples)
        with torch.no_grad(), optimizers.exact_loading():
            for undoing in self._undoings:
                undoing()
            # Besides batch statistics, this mends what an aborted NCCL broadcast has written into them.
            self._unset_new_buffers()
            for owner, name, weight in self._weights:
                owner[name] = weight
            for (owner, name), committed in zip(self._buffers, self._buffer_copies, strict=True):
                owner[name] = owner[name].copy_(committed) if is_like(owner[name], committed) else committed.clone()
        for module, mode in zip(self._modules, self._modes, strict=True):
            module.training = mode  # the round may have ended during an evaluation
        self._watched = [(tensor, tensor._version) for tensor, _ in self._watched]  # loading it counts as a change
        return is_whole

    def mend_buffers(self) -> None:
        """Puts the committed numbers back where a buffer has become NaN or infinite."""
        for (owner, name), committed in zip(self._buffers, self._buffer_copies, strict=True):
            if is_like(live := owner[name], committed) and not live.isfinite().all():
                live.detach().copy_(live.where(live.isfinite(), committed))

    def _remember(self, value: Any) -> Any:
        """Records how to undo changes inside the value, and returns what to put back into its container."""
        if type(value) in _IMMUTABLE or id(value) in self._left_alone:
            return value
        if isinstance(value, Tensor):
            if _is_small([value]) and not value.is_inference():
                self._undoings.append(partial(value.copy_, value.detach().clone()))
            else:
                self._watch(value)
        elif isinstance(value, dict):
            self._undoings.append(partial(refill, value, {key: self._remember(item) for key, item in value.items()}))
        elif isinstance(value, list | set | deque):
            self._undoings.append(partial(refill, value, [self._remember(item) for item in value]))
        elif type(value) is tuple:
            return tuple(map(self._remember, value))
        else:
            return copy.deepcopy(value, dict(self._left_alone))
        return value

    def _copy_of(self, state_dict: Any) -> Any:
        tensors = trees.tensors(state_dict).values()
        if not _is_small(tensors):
            for tensor in tensors:
                self._watch(tensor)
        return self._duplicate(state_dict, tensors)

    def _load(self, found: Any, state_dict: Any) -> None:
        """Loads a copy, because an object may keep or change what it is given, and this may be needed again."""
        found.load_state_dict(self._duplicate(state_dict, trees.tensors(state_dict).values()))

    def _duplicate(self, state_dict: Any, tensors: Collection[Tensor]) -> Any:
        is_small = _is_small(tensors)
        copies = {id(tensor): tensor.detach().clone() if is_small else tensor for tensor in tensors}
        return copy.deepcopy(state_dict, self._left_alone | copies)

    def _watch(self, tensor: Tensor) -> None:
        if not tensor.is_inference():  # which can't be changed in place
            self._watched.append((tensor, tensor._version))

    def _unset_new_buffers(self) -> None:
        """Takes back the first value of a buffer that was None. One that is not persistent is a cache, and stays."""
        committed = {(id(owner), name) for owner, name in self._buffers}
        for module in self._modules:
            for name in module._buffers.keys() - module._non_persistent_buffers_set:
                if (id(module._buffers), name) not in committed:
                    module._buffers[name] = None

    def _copy_buffers(self) -> None:
        # They are looked up through their module, because a pass may assign a new one.
        self._buffers: list[tuple[Any, str]] = []
        self._weights: list[tuple[Any, str, Tensor]] = []
        for owner in (module._buffers for module in self._modules):
            for name, buffer in owner.items():
                if buffer is not None and quantized.is_weight(name, buffer):
                    self._weights.append((owner, name, buffer))
                elif buffer is not None:
                    self._buffers.append((owner, name))
        live = [owner[name].detach() for owner, name in self._buffers]
        if live and len(live) == len(self._buffer_copies) and all(map(is_like, live, self._buffer_copies)):
            functions.copy_each(self._buffer_copies, live)
        else:
            self._buffer_copies = [buffer.clone() for buffer in live]


def _is_small(tensors: Collection[Tensor]) -> bool:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors) <= MOST_BYTES_COPIED
