"""The script's function has the settings that were made outside it, although it runs in another thread."""

import pytest
import torch

from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks import loading
from elasticjob.training.groups import threads


def test_autocast_the_default_device_and_saving_hooks_apply_in_the_call_and_not_in_the_next():
    def look():
        product = torch.ones(2, 2, device="cpu", requires_grad=True) @ torch.ones(2, 2, device="cpu")
        found = product.dtype, torch.ones(1).device.type, bool(saved), torch.is_grad_enabled()
        saved.clear()
        torch.set_grad_enabled(False)  # as in an evaluation that is interrupted
        return found

    def call():
        return threads.call(look, print, lambda *_: False)

    saved = []
    with torch.autocast("cpu"), torch.device("meta"), torch.autograd.graph.saved_tensors_hooks(saved.append, print):
        assert call() == (torch.bfloat16, "meta", True, True)
    assert call() == (torch.float32, "cpu", False, True)


def test_the_default_type_of_autocast_applies_too():
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    try:
        assert threads.call(lambda: torch.get_autocast_dtype("cuda"), print, lambda *_: False) == torch.bfloat16
    finally:
        torch.set_autocast_dtype("cuda", torch.float16)


def test_an_autocast_around_all_steps_never_uses_an_earlier_steps_weights():
    def train():
        weight = torch.ones(1, 1, requires_grad=True)
        return [(weight.data.add_(1) and weight @ weight).item() for _ in range(2)]

    with torch.autocast("cpu"):
        assert threads.call(train, print, lambda *_: False) == [4, 9]


@pytest.mark.parametrize("enabled", [True, False])
def test_a_framework_inside_autocast_is_not_resized_because_stock_would_use_the_first_weights(enabled):
    weight = torch.ones(1, 1, requires_grad=True)
    with torch.autocast("cpu", enabled=enabled):
        assert [torch.autocast("cpu")(lambda: weight.data.add_(1) and weight @ weight)() for _ in range(2)] == [4, 4]
        with pytest.raises(UnsupportedScript, match=r"inside torch\.autocast"):
            loading.begin_training(is_sharded=False)
