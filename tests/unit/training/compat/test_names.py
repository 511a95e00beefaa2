"""A torch that lacks a private name is found before the first step, and a hook that only measures does without it."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch.distributed.utils

import elasticjob
from elasticjob.agent.in_worker import reports
from elasticjob.agent.in_worker.meter import Meter
from elasticjob.training import compat
from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks import loading

PRIVATE = re.compile(r"\b(torch|dist|c10d)(\.\w+)*\._[a-zA-Z]|from torch[\w.]* import _")


def test_the_library_refuses_such_a_torch_and_a_frameworks_job_is_held(monkeypatch):
    assert compat.problem() is None
    monkeypatch.delattr(torch.distributed.utils, "_sync_params_and_buffers")
    with pytest.raises(RuntimeError, match=r"has no torch\.distributed\.utils\._sync_params_and_buffers"):
        elasticjob.run(print)(elasticjob.State())
    with pytest.raises(UnsupportedScript, match="_sync_params_and_buffers"):
        loading.begin_training(is_sharded=False)


def test_a_timer_that_cannot_be_installed_only_says_so(capsys):
    reports._optional(Meter(None, print).watch_loaders)(SimpleNamespace())
    assert "_BaseDataLoaderIter" in capsys.readouterr().err


def test_only_compat_calls_torchs_private_functions():
    folder = Path(compat.__file__).parents[1]
    others = (file for file in folder.rglob("*.py") if file.parent.name != "compat")
    code = {file.name: re.sub(r'"[\w.]+"', "", file.read_text()) for file in others}  # a module's name is no call
    assert [name for name, text in code.items() if PRIVATE.search(text)] == []
