"""Tells from a pass's autograd graph whether its gradient may depend on what the script has asked about other ranks.

A gradient follows from the graph and from the values that its nodes have saved. Nodes from before a pass's first
question can't depend on the answer. Most scripts ask only to report a metric, and have few nodes after that.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.autograd import Function

from elasticjob.training.callers import is_the_scripts
from elasticjob.training.frameworks.patches import replaced_in_class

_MOST_NODES = 16
_SCALINGS = ("MulBackward", "DivBackward")


def signature(loss: Tensor, first: int) -> Hashable | None:
    """Returns a description of the autograd nodes from sequence number `first` on, with their scalar factors.

    It returns None if there are too many nodes, or if they have saved other values.
    """
    nodes, description = [loss.grad_fn], list[Hashable]()
    for node in nodes:  # the list grows during the loop
        if node is None or hasattr(node, "variable"):
            description.append(id(getattr(node, "variable", None)))
        elif node._sequence_nr() < first:
            description.append(node._sequence_nr() - first)
        elif len(nodes) > _MOST_NODES or (factors := _factors(node)) is None:
            return None
        else:
            description.append((node.name(), factors))
            nodes += [following for following, _ in node.next_functions]
    return tuple(description)


def _factors(node: Any) -> tuple[Any, ...] | None:
    """Returns the scalars that a node has saved, without its shapes, or None if it may have saved more."""
    if function := getattr(node, "_forward_cls", None):
        return () if function.__module__.startswith("torch.nn.parallel") else None
    names = dir(node)
    if any(name.startswith("_raw_saved_") for name in names) and not node.name().startswith(_SCALINGS):
        return None
    values = [getattr(node, name) for name in names if name.startswith("_saved_") and "_sym_" not in name]
    if any(isinstance(value, Tensor) and value.numel() > 1 for value in values):
        return None
    return tuple(repr(value.tolist() if isinstance(value, Tensor) else value) for value in values)


class BackwardCode:
    """Detects whether the script's own code runs in its backward passes. The graph can't show what such code does."""

    def __init__(self, model: nn.Module) -> None:
        hooks = [parameter._backward_hooks for parameter in model.parameters()]
        hooks += [own for module in model.modules() for own in (module._backward_hooks, module._backward_pre_hooks)]
        found = [*Function.__subclasses__(), *(hook for own in hooks if own for hook in own.values())]
        self.is_found = any(map(is_the_scripts, found))

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Detects the hooks that the script registers on tensors inside the block."""
        register = Tensor.register_hook

        def note_and_register(tensor: Tensor, hook: Any) -> Any:
            self.is_found = self.is_found or is_the_scripts(hook)
            return register(tensor, hook)  # type: ignore[no-untyped-call]

        with replaced_in_class(Tensor, register_hook=note_and_register):
            yield
