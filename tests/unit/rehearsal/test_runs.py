"""The runs that a rehearsal compares with."""

import sys
from pathlib import Path

import pytest

from elasticjob.api.spec import ResizePolicy
from elasticjob.rehearsal import runs
from elasticjob.rehearsal.options import Options


@pytest.mark.parametrize("policy", [None, *ResizePolicy])
def test_an_undisturbed_run_loads_no_adapter_whatever_the_policy(monkeypatch, tmp_path, policy):
    monkeypatch.setattr(runs, "_steering", lambda _name, options, *_: options.spec(tmp_path, tmp_path))
    options = Options(Path(__file__), Path(sys.executable), resize_policy=policy, resume_args=("--resume",))
    spec = runs._stock("undisturbed", options, tmp_path, None, adds_noise=False)
    assert (spec.resize_policy, bool(spec.resume_args)) == (ResizePolicy.RESTART, False)
