"""A part of the State that only rank 0 keeps up, under real agents."""

import pytest
import torch

SCRIPT = """
import sys, time
from pathlib import Path
import torch, torch.distributed as dist
import elasticjob
from elasticjob.training.sync import comparison

comparison._LEAST_SECONDS_BETWEEN = 3600
folder, is_sharded = Path(sys.argv[1]), sys.argv[2] == "True"
state = elasticjob.State(best=9.0, checkpoint_dir=folder / "saved")

@elasticjob.run
def train(state):
    if is_sharded:
        state.attach(model=torch.nn.Identity(), max_lag=1)
    while True:
        if state.step == 3 and dist.get_rank() == 0:
            state.best = 0.5
        state.commit()
        time.sleep(0.02)

train(state)
"""


@pytest.mark.parametrize("is_sharded", [False, True], ids=["replicated", "sharded"])
def test_the_job_saves_and_fails_by_name_before_a_shrink_loses_a_part(stage, is_sharded):
    script = stage.write("script.py", SCRIPT)
    for pod in "ab":
        stage.launch(pod, "torchrun", "--nproc-per-node=1", str(script), str(stage.folder), str(is_sharded), warm=True)
    stage.begin("a", "b", grace=60)
    assert stage.until(lambda: stage.registration("b").differing_parts, "the report") == ("state.best",)
    stage.stop("drain")
    assert {stage.outcome(pod).result for pod in "ab"} == {"stopped"}

    stage.begin("b", grace=60, steps=4)
    outcome = stage.outcome("b")
    assert (outcome.result, "StateDiffers: " in outcome.traceback) == ("failed", True)
    assert "state.best" in outcome.traceback.splitlines()[-1]
    saved = max(stage.folder.glob("saved/*.sharded/.metadata" if is_sharded else "saved/*.pt"))
    assert "step-000000000" not in str(saved)
    if not is_sharded:
        stage.agents["a"].terminate()
        stage.agents["a"].wait(60)
        copies = [torch.load(saved.with_suffix(".by-rank") / f"{rank}.pt") for rank in (0, 1)]
        assert copies == [{"best": 0.5}, {"best": 9.0}]
