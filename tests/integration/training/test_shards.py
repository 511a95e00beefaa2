"""Sharded state under real agents."""

import functools
import re

import pytest
import torch

from tests.integration.training.job import ShardedJob
from tests.support.agents import BIN

IN_A_STEP = ["forward", "backward", "stepped", "serving", "receiving", "settling", "checkpoint"]
IN_A_RESHARDING = ["capturing", "resuming", "built", "serving", "receiving", "filled", "attached"]
LAG = 3
# With torch 2.4, which `make compat` tries, FSDP2 needs a GPU. The tests that take any sharding then use ZeRO.
HAS_FSDP2 = not any(BIN.parent.glob("lib/*/site-packages/torch-2.[45].*"))
SHARDED = "--kind=fsdp" if HAS_FSDP2 else "--kind=zero"
with_fsdp2 = functools.partial(pytest.param, marks=pytest.mark.skipif(not HAS_FSDP2, reason="this torch's needs a GPU"))


@pytest.mark.parametrize(("kind", "pods"), [with_fsdp2("fsdp", "abc"), with_fsdp2("hsdp", "abcd")])
def test_a_fault_at_any_point_costs_at_most_the_lag_and_needs_no_checkpoint(stage, kind, pods):
    job = ShardedJob(stage, pods, f"--kind={kind}", f"--lag={LAG}", "--interval=0.2")
    job.train(pods)
    faults = [(point, False) for point in IN_A_STEP] + [(point, True) for point in IN_A_RESHARDING]
    for number, (point, is_in_a_change) in enumerate(faults):
        # Of HSDP's replicas, only the first writes. It copies nothing until it is at an odd size.
        victim, fault = pods[0 if number % 2 == 0 else 1], "SIGSTOP" if number % 3 == 0 else "SIGKILL"
        members = pods[:3] if point in ("serving", "receiving") else pods
        if is_in_a_change and point == "capturing":
            job.arm(victim, point, fault)
            stage.stop("drain")
        elif is_in_a_change:
            job.drain()
            job.arm(victim, point, fault)
            job.begin(members[::-1])
        else:
            job.drain()
            job.train(members)
            job.arm(victim, point, fault)
        survivors = pods.replace(victim, "")
        before = [job.pid(pod) for pod in survivors]
        job.lose(victim)
        assert job.train(survivors).lost <= LAG, (point, victim)
        job.drain()
        assert job.train(pods).lost == 0, (point, victim)
        logs = "\n".join(stage.log(pod)[-6000:] for pod in survivors)
        assert [job.pid(pod) for pod in survivors] == before, f"{point}, {victim}\n{logs}"
    job.finish()
    assert not any("Resuming from" in stage.log(pod) for pod in pods)


@pytest.mark.parametrize(("kind", "procs"), [with_fsdp2("fsdp", 1), ("zero", 1), with_fsdp2("tp", 2)])
def test_planned_changes_lose_no_step_without_a_checkpoint_folder_however_many_leave(stage, kind, procs):
    job = ShardedJob(stage, "abc", f"--kind={kind}", "--loaders=1", procs=procs)
    job.train("ab")
    assert job.change("cab").lost == 0
    job.drain()
    assert job.train("b").lost == 0
    assert job.change("abc").lost == 0
    job.arm("a", "stepped", "SIGKILL")
    job.lose("a")
    assert job.train("bc").lost <= 10

    # A leaver serves the next round, and exits when that has copies of its own.
    job.drain()
    assert job.train("abc").lost == 0
    job.prepare("ab")
    order = job.switch()
    job.dismiss("c")
    assert job.until_commits(order).lost == 0
    job.until_gone("c")

    # If the next round is long in coming, it hands its pieces to one that stays.
    stage.stop("drain", grace=6)
    job.dismiss("a")
    job.until_gone("a")
    assert job.train("b").lost == 0
    job.finish()


def test_without_a_whole_copy_it_loads_a_checkpoint_or_says_that_the_state_is_lost(stage):
    job = ShardedJob(stage, "abcx", SHARDED, "--interval=3600", "--lag=2")
    job.train("abc", commits=3)
    stage.stop("drain", suspended=True)
    job.dismiss("abc")
    job.until_gone("abc")
    assert (stage.folder / f"saved/step-{job.progress.steps:09d}.sharded/.metadata").exists()
    saved = job.progress.steps
    assert job.train("x", commits=3).lost == 0

    def lose_x():
        job.arm("x", "forward", "SIGKILL")
        job.lose("x")

    lose_x()
    assert job.train("x").resumed_from == saved
    lose_x()
    (stage.folder / "saved").rename(stage.folder / "away")
    job.begin("x")
    assert re.search(r"elasticjob.StateLost: The job had reached step \d+", stage.outcome("x").traceback)
    (stage.folder / "away").replace(stage.folder / "saved")
    job.train("x")
    job.finish()


def test_at_one_size_a_run_through_losses_and_a_suspension_has_the_same_dropout(stage):
    def result(name):
        assert {stage.outcome(pod).result for pod in job.members} == {"succeeded"}
        return torch.load((stage.folder / "result-0.pt").rename(stage.folder / name))

    job = ShardedJob(stage, "abxy", SHARDED, "--dropout=0.5", "--steps=60", "--interval=3600", "--pause=0.05")
    job.train("ab")
    job.arm("a", "stepped", "SIGKILL")
    job.lose("a")
    job.train("ba")
    stage.stop("drain", suspended=True)
    job.dismiss("ab")
    job.until_gone("ab")
    job.train("xy")
    disturbed = result("disturbed")
    (stage.folder / "saved").rename(stage.folder / "away")
    job.train("xy", steps=0)
    torch.testing.assert_close(disturbed, result("undisturbed"), rtol=0, atol=0)


def test_torchs_checks_of_each_collective_get_in_the_way_of_no_change(stage):
    """It is sharded because torch 2.13's own DistributedDataParallel crashes with this setting."""
    job = ShardedJob(stage, "ab", SHARDED, TORCH_DISTRIBUTED_DEBUG="DETAIL")
    job.train("a")
    assert job.change("ab").lost == 0
    job.arm("a", "backward", "SIGSTOP")
    job.lose("a")
    assert job.train("b").lost <= 10
    job.finish()
