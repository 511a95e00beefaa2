"""Follows which of a model's parameters are frozen, and which of its modules train."""

from torch import nn


class Switches:
    """Which of a model's parameters are frozen, and which of its modules train. A script may change that as it goes."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters, self._modules = list(model.parameters()), list(model.modules())

    def read(self) -> str:
        """Returns the flags as a hex string, which is cheap to copy at each commit."""
        switches = [parameter.requires_grad for parameter in self._parameters] + [m.training for m in self._modules]
        return bytes(switches).hex()

    def restore(self, text: str) -> None:
        switches = map(bool, bytes.fromhex(text))
        for parameter, is_on in zip(self._parameters, switches, strict=False):
            parameter.requires_grad_(is_on)
        for module, is_on in zip(self._modules, switches, strict=False):
            module.training = is_on
