"""A job has one run in each tracker, whichever node is rank 0. The trackers write only to local files."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.recipes.test_auto import LIGHTNING, TRAINER, job_beside_stock, suspend_and_resume, until_step

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def _trackers(monkeypatch):
    setup = [Path(__file__).parents[2] / "hack/setup", "recipes", "trackers"]
    monkeypatch.setenv("FRAMEWORKS", f"{os.environ['FRAMEWORKS']}:{subprocess.check_output(setup, text=True).strip()}")


@pytest.mark.usefixtures("_trackers")
@pytest.mark.parametrize("script", [TRAINER, LIGHTNING], ids=["trainer", "lightning"])
def test_each_tracker_has_one_run_through_a_lost_rank_0_and_a_suspension(tmp_path, script):
    with job_beside_stock(tmp_path, [script, "tracks", "dropout"], pace=0.5) as job:
        first, _ = until_step(job, 3, nodes=2, mode="SameRun")
        job.make_room_for(1)
        job.kill_pod(first)
        until_step(job, 15, nodes=1, mode="SameRun")
        assert "RankZeroMoved" not in [entry.get("verdict") for entry in job.status["history"]]
        suspend_and_resume(job)
    ours = tmp_path / "ours"
    events = list(ours.glob("out/**/events.out.tfevents.*"))
    in_wandb = [folder.name.rpartition("-")[2] for folder in ours.glob("wandb/offline-run-*")]
    (losses,) = (file for file in ours.glob("mlruns/*/*/metrics/loss*") if file.name in ("loss", "loss_step"))
    steps = {int(line.split()[2]) for line in losses.read_text().splitlines()}
    assert (len(events) >= 3, len({file.parent for file in events})) == (True, 1)
    assert (len(in_wandb) >= 3, len(set(in_wandb))) == (True, 1)
    assert min(steps) <= 1 < 39 <= max(steps)
