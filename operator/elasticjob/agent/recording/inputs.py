"""Finds out which samples a script trains on, from what its model is called with.

A DataLoader alone would not tell: scripts skip batches, frameworks read ahead, and some scripts have none.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from elasticjob.agent.recording import fingerprints
from elasticjob.agent.recording.batches import LoadedBatches, bytes_of, digest, tensors_in
from elasticjob.protocol.recording import Inputs


class InputWatcher:
    """Reports the inputs of each outermost call of a trainable module, and whether it is in training mode."""

    def __init__(self, on_inputs: Callable[[Inputs, bool], None]) -> None:
        self.batches = LoadedBatches()
        self.has_seen_batch_norm = self.has_seen_random_layers = False
        self.epsilon = 0.0  # of the least precise dtype that a module has returned
        self._on_inputs = on_inputs
        self._calls = threading.local()

    def watch_modules(self, modules: Any) -> None:
        call, calls = modules.Module.__call__, self._calls

        def watched_call(module: Any, /, *arguments: Any, **keywords: Any) -> Any:
            if "BatchNorm" in type(module).__name__ and module.training:
                self.has_seen_batch_norm = True
            if not sys.modules["torch"].is_grad_enabled() or _is_probing():
                return call(module, *arguments, **keywords)
            if getattr(calls, "is_inside", False):
                return self._note_output(call(module, *arguments, **keywords))
            self._note_call(module, arguments, keywords)
            calls.is_inside, generators = True, fingerprints.of_generators()
            try:
                return self._note_output(call(module, *arguments, **keywords))
            finally:
                calls.is_inside = False
                self.has_seen_random_layers |= generators != fingerprints.of_generators()

        modules.Module.__call__ = watched_call

    def _note_output(self, output: Any) -> Any:
        torch = sys.modules["torch"]
        if isinstance(output, torch.Tensor) and output.dtype in (torch.float16, torch.bfloat16):
            self.epsilon = max(self.epsilon, torch.finfo(output.dtype).eps)
        return output

    def _note_call(self, module: Any, *arguments: Any) -> None:
        is_recomputing = sys.modules["torch"]._C._current_graph_task_id() != -1
        if is_recomputing or not any(parameter.requires_grad for parameter in module.parameters()):
            return
        tensors = list(tensors_in(arguments))
        if not tensors or tensors[0][1].grad_fn:  # that is another module's output
            return
        named = dict(reversed(tensors))
        batch, mask = named.get("input_ids", tensors[0][1]), named.get("attention_mask")
        with suppress(RuntimeError):  # it has no memory of its own, as under vmap
            data = bytes_of(batch * mask if mask is not None and mask.shape == batch.shape else batch)
            size = len(data) // len(batch)
            # Without its padding, a sample is the same in any batch.
            rows = (data[start : start + size].strip(b"\0") for start in range(0, len(data), size))
            self._on_inputs(Inputs(list(map(digest, rows)), self.batches.take(batch), batch.numel()), module.training)


def _is_probing() -> bool:
    """Whether an adapter is checking the script with passes whose gradients it throws away."""
    probe = sys.modules.get("elasticjob.training.frameworks.checks.probe")
    return bool(probe and probe.is_probing)
