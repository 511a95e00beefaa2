"""Turns dropout off in a rehearsal's workers.

Its masks depend on how a batch is split among the ranks, so two runs that have it on can't be compared.
"""

from collections.abc import Callable
from typing import Any

# All of torch's layers and functions for dropout end in one of these, or in attention.
_OPERATORS = (
    *(f"{kind}dropout{end}" for kind in ("", "alpha_", "feature_", "feature_alpha_") for end in ("", "_")),
    *("lstm", "gru", "rnn_tanh", "rnn_relu"),
)
_ATTENTION = "scaled_dot_product_attention"
_KEYWORDS = ("p", "dropout", "dropout_p")


class Dropout:
    """Replaces the probability with zero in each operator that has one."""

    def __init__(self) -> None:
        self.was_asked_for = False

    def turn_off(self, torch: Any) -> None:
        for name in _OPERATORS:
            operator = self._without_dropout(torch, name, getattr(torch, name))
            setattr(torch, name, operator)
            setattr(torch._VF, name, operator)
        functional = torch.nn.functional
        setattr(functional, _ATTENTION, self._without_dropout(torch, _ATTENTION, getattr(functional, _ATTENTION)))

    def _without_dropout(self, torch: Any, name: str, operator: Callable[..., Any]) -> Callable[..., Any]:
        def zero(probability: float) -> float:
            self.was_asked_for |= probability > 0 and torch.is_grad_enabled()
            return 0.0

        def call(*arguments: Any, **keywords: Any) -> Any:
            # The probability is the only float that these operators take by position.
            positional = [zero(value) if isinstance(value, float) else value for value in arguments]
            return operator(*positional, **{k: zero(v) if k in _KEYWORDS else v for k, v in keywords.items()})

        torch.jit._builtins._register_builtin(call, f"aten::{name}")  # or TorchScript would try to compile it
        return call
