"""The node check fails only what it has seen to be wrong."""

import ctypes
from types import SimpleNamespace

import pytest
import torch

from elasticjob.agent.node_check import devices, nvml, running

CPU = [torch.device("cpu")]


def test_a_healthy_machine_passes_with_its_speed_unless_the_check_is_off(monkeypatch, tmp_path):
    result = running.begin(1, tmp_path)()
    assert (bool(result.device), result.speed > 0, result.check_problem) == (True, True, "")
    monkeypatch.setenv("ELASTICJOB_NODE_CHECK", "false")
    assert running.begin(1, tmp_path)() == devices.Result()


@pytest.mark.parametrize("error", [2**-10, torch.nan])
def test_one_wrong_element_fails(monkeypatch, error):
    def multiply(left, right):
        (product := torch.matmul(left, right))[200, 7] += error
        return product

    monkeypatch.setattr(torch.Tensor, "__matmul__", multiply)
    assert devices.check(CPU).check_problem == "cpu has multiplied two matrices wrongly."


@pytest.mark.parametrize(
    ("text", "fails"), [("CUDA error: uncorrectable ECC error encountered", True), ("CUDA out of memory", False)]
)
def test_only_an_error_of_the_hardware_fails(monkeypatch, text, fails):
    def multiply(*_):
        raise RuntimeError(text)

    monkeypatch.setattr(torch.Tensor, "__matmul__", multiply)
    result = devices.check(CPU)
    assert (bool(result.device), bool(result.check_problem)) == (fails, fails)


@pytest.mark.parametrize(("error", "value", "action"), [(0, 0, None), (0, 1, "a reset"), (3, 1, None), (0, 9, None)])
def test_nvml_is_believed_only_if_its_answer_is_understood(monkeypatch, error, value, action):
    def answer(device, count, field):
        words = ctypes.cast(field, ctypes.POINTER(ctypes.c_uint))  # by the offsets in nvml.h
        words[7], words[8] = error, value
        return int(words[0] != 230)

    calls = {"nvmlInit_v2": int, "nvmlDeviceGetHandleByUUID": lambda *_: 0, "nvmlDeviceGetFieldValues": answer}
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(**calls))
    assert nvml.recovery_action("GPU-0") == action


def test_an_image_without_nvml_passes(monkeypatch):
    monkeypatch.setattr(nvml, "LIBRARY", "libmissing.so")
    assert nvml.recovery_action("GPU-0") is None
