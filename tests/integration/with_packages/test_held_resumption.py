"""A held job that is killed and resumed has the batches and the losses of the stock framework's undisturbed run.

Every case has dropout, a dataset that draws random numbers and changes with each epoch, and a collator with a state.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.api import ROOT

# `make recipes` has more.
CASES = {
    "transformers": ["evaluating masking", "workers", "stream", "unbatched", "persistent shuffling", "unstorable"],
    "lightning": ["buffered", "workers", "shuffling", "persistent cycled", "unstorable"],
}


@pytest.mark.parametrize("framework", CASES)
def test_each_step_is_taken_once_as_in_the_undisturbed_run(tmp_path, framework):
    assert_exact(tmp_path, framework, CASES[framework])


def assert_exact(tmp_path, framework, cases):
    held, stock, errors = batches_of(tmp_path, framework, cases)
    assert "Traceback" not in errors, errors[-5000:]
    assert {len(steps) for steps in stock.values()} == {16}
    if undisturbed := stock.get("unstorable"):  # no checkpoint is whole, so each start begins anew
        stock["unstorable"] = [step for last in (3, 6, 8, 14, 16) for step in undisturbed[:last]]
    assert [case for case in stock if held[case] != stock[case]] == []


def batches_of(tmp_path, framework, cases):
    """Returns each case's batches in a held job and under the stock framework, and what both have logged."""
    paths = f"{ROOT / 'operator'}:{os.environ['FRAMEWORKS']}"
    variables = {"PYTHONPATH": paths, "ELASTICJOB_RUN_ID": "run", "GROUP_WORLD_SIZE": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, Path(__file__).with_name("held_resumption.py"), tmp_path, framework, *cases]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-5000:]
    held, stock = (
        {case: (tmp_path / case / name / "batches").read_text().splitlines() for case in cases}
        for name in ("held", "stock")
    )
    return held, stock, result.stderr
