"""What real agents do with a holder that is in the script's own code when its round is stopped."""

import time

import pytest

from elasticjob.protocol import records
from elasticjob.protocol.records import Activity

SCRIPT = """
    import os, sys, time
    from pathlib import Path
    import torch, torch.distributed as dist
    import elasticjob

    model = torch.nn.Linear(1, 1)
    sgd = torch.optim.SGD(model.parameters(), lr=0)
    state = elasticjob.State(model=model, sgd=sgd, checkpoint_dir="saved", checkpoint_interval=3600)

    @elasticjob.run
    def train(state):
        rank = dist.get_rank()
        Path(f"began-{rank}").write_text(f"[{state.step}, {os.getpid()}]")
        while True:
            dist.barrier()
            sgd.step()
            state.commit()
            if Path(f"exit-{rank}").exists():
                sys.exit(0)
            if Path(f"busy-{rank}").exists():
                Path(f"paused-{rank}").write_text(str(state.step))
                while Path(f"busy-{rank}").exists():
                    time.sleep(0.01)
            time.sleep(0.01)

    train(state)
"""


@pytest.fixture
def launch(stage):
    def launch(procs, **variables):
        script = stage.write("script.py", SCRIPT)
        stage.launch("a", "torchrun", f"--nproc-per-node={procs}", script, warm=True, **variables)
        stage.begin("a")
        return stage.note("began-0")[1]

    return launch


def test_the_only_holder_outlasts_the_grace_period_until_it_pauses_or_the_operator_gives_up(stage, launch):
    pid, busy = launch(1), stage.write("busy-0", "")
    step = stage.note("paused-0")
    stage.stop("abort", grace=0)

    def has_been_seen_there():
        """Its place is reported after 11 s without a step, which is over twice the least grace period."""
        activity = stage.read(Activity, records.ACTIVITY + "a")
        return not stage.registration("a").running or (activity and activity.places)

    stage.until(has_been_seen_there, "the agent to report where its worker is")
    busy.unlink()
    stage.begin("a", steps=step)
    (resumed_from, same_pid) = stage.note("began-0")
    assert (resumed_from >= step > 0, same_pid) == (True, pid)

    stage.write("busy-0", "")
    stage.note("paused-0")
    stage.stop("abort", grace=3600)
    stage.stop("dump", grace=3600)
    stage.outcome("a")
    assert stage.registration("a").state_step is None
    assert "will be restarted" in stage.log("a")


def test_a_rank_that_exits_early_is_named_and_a_busy_one_leaves_its_sibling_time_to_save(stage, launch):
    launch(2, ELASTICJOB_POD_GRACE="16")
    early = stage.write("exit-1", "")
    outcome = stage.outcome("a")
    assert (outcome.result, outcome.rank, outcome.cause, outcome.exited_rank) == ("failed", 0, "peer", 1)

    early.unlink()
    stage.begin("a")
    stage.note("began-0")
    stage.write("busy-1", "")
    step = stage.note("paused-1")
    stage.agents["a"].terminate()
    killed_at = time.time() + 16  # as the kubelet would
    stage.stop("abort", grace=16)
    assert stage.agents["a"].wait(90) == 143
    assert (stage.folder / f"saved/step-{step:09d}.pt").stat().st_mtime < killed_at
