import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.api import ROOT


def test_a_streaming_dataset_gives_each_sample_once_an_epoch_wherever_it_is_stopped(tmp_path):
    paths = f"{ROOT / 'operator'}:{os.environ['FRAMEWORKS']}"
    env = os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("streaming.py"), tmp_path]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    results, refusals = json.loads(result.stdout)
    for name, found in results.items():
        assert sorted(index for step in found["whole"] for index in step) == sorted(2 * found["expected"]), name
        assert found["stopped"] == found["with workers"] == found["whole"], name
    rows = [8] * 13 + [6, 2, 6]  # the last before each stop, which is shorter once lanes have ended
    assert results["json"]["reads"] == results["parquet"]["reads"] == 400 + sum(rows), "only a row is read again"
    assert ["on other files" in refusal for refusal in refusals] == [True, False, False]
    assert ("read other samples" in refusals[1], refusals[2]) == (True, "")
    assert "leaves its shuffle buffer out" in result.stderr
