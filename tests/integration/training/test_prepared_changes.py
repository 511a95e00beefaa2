"""Changes that are prepared while training goes on, under real agents."""

import itertools
import os
import signal
from contextlib import suppress

import pytest

from elasticjob.protocol import records
from elasticjob.protocol.records import Outcome
from tests.integration.training.job import Job

PAUSE = "--pause=0.1"


def add(job, pod):
    """A newcomer, whose script has loaded."""
    job.launch(pod)
    job.stage.until(lambda: job.stage.registration(pod), f"{pod} to register")


@pytest.mark.parametrize(("procs", "options"), [(1, ["--loaders=1"]), (2, ["--micro=2", "--scaler"])], ids=["1", "2"])
def test_no_member_stops_for_a_growth_a_swap_or_a_shrink(stage, procs, options):
    job = Job(stage, "a", PAUSE, *options, procs=procs)
    job.train("a")
    first = job.pid("a")
    add(job, "b")
    assert job.change("ab").lost == 0
    add(job, "c")
    assert job.change("ac").lost == 0
    assert stage.read(Outcome, records.OUTCOMES + "a") is None
    assert job.pid("a") == first
    assert job.change("c").lost == 0
    assert job.change("cb").lost == 0  # b has an older state
    job.finish(2 * procs)


def test_a_change_that_is_overtaken_or_called_off_leaves_the_round_alone(stage):
    job = Job(stage, "abc", PAUSE)  # c is a spare, which has registered before the first step
    stage.until(lambda: stage.registration("c"), "c to register")
    order = job.begin("ab")
    job.until_commits(order)
    job.prepare("abc")
    job.prepare("ac")
    stage.announce()
    stage.until(lambda: not any(stage.registration(pod).prepared for pod in "abc"), "all to give it up")
    job.until_commits(order, commits=len(job.commits("a")) + 3)
    assert job.change("bc").lost == 0
    job.finish(2)


@pytest.mark.parametrize(
    ("role", "points"),
    [
        ("holder", ["connecting", "stopping", "switching"]),
        ("leaver", ["stopping", "forward"]),
        ("newcomer", ["connecting", "switching", "handover"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_at_any_stage_of_a_swap_loses_no_step(stage, role, points):
    """The round goes from a and b to a and a newcomer. The victim is killed and frozen in turns."""
    job = Job(stage, "ab", PAUSE)
    job.train("ab")
    for point, newcomer, fault in zip(points, "cdef", itertools.cycle(["SIGKILL", "SIGSTOP"])):
        victim, survivor = {"holder": "ab", "leaver": "ba", "newcomer": newcomer + "a"}[role]
        before, order = job.pid(survivor), None
        add(job, newcomer)
        if point == "connecting":
            job.arm(victim, point, fault)
            stage.announce("a", newcomer)
        else:
            job.prepare(["a", newcomer])
            job.arm(victim, point, fault)
            order = job.switch(grace=6) if point != "forward" else None
        stage.until(lambda victim=victim: not (stage.folder / f"fault-{victim}").exists(), f"{point} on {victim}")
        if role == "leaver":  # the others need no further order to get past it
            assert job.until_commits(order or job.switch(grace=6)).lost == 0, point
        stage.announce()
        stage.stop("abort")
        stage.until(lambda survivor=survivor: not stage.registration(survivor).running, "the survivor to pause")
        with suppress(ProcessLookupError):
            os.kill(int((stage.folder / "victim").read_text()), signal.SIGKILL)
        assert job.train("ab", steps=0).lost == 0, point
        assert job.pid(survivor) == before, point
        stage.signal(newcomer, signal.SIGKILL)
    job.finish(2)


@pytest.mark.parametrize("is_ordered", [False, True], ids=["called-off", "ordered"])
def test_training_that_ends_during_a_change_waits_to_learn_what_became_of_it(stage, is_ordered):
    job = Job(stage, "abc", "--pause=0.1")
    job.train("ab")
    job.prepare("abc")
    stage.write("finish", "")
    stage.until(lambda: stage.registration("a").finishing, "a to ask for no change")
    assert not list(stage.folder.glob("result-*"))
    if is_ordered:
        job.switch()
    else:
        stage.announce()
    job.finish(2 + is_ordered)


def test_a_member_that_is_told_to_stop_trains_on_while_a_change_is_announced(stage):
    job = Job(stage, "ab", "--pause=0.2")
    order = job.begin("ab")
    job.until_commits(order)
    stage.announce("a")
    stage.agents["b"].terminate()
    stage.until(lambda: stage.registration("b").leaving, "b to say so")
    add(job, "c")
    job.until_commits(order, commits=len(job.commits("b")) + 15)  # longer than it would wait for an order
    assert job.change("ac").lost == 0
    assert stage.agents["b"].wait(60) == 143
    job.finish(2)


def test_training_does_not_end_with_a_member_that_may_be_killed_at_any_moment(stage):
    job = Job(stage, "ab")
    job.train("ab")
    stage.announce("a")
    stage.agents["b"].terminate()
    stage.until(lambda: stage.registration("b").leaving, "b to say so")
    stage.write("finish", "")
    stage.until(lambda: stage.registration("a").finishing, "a to reach the end")
    stage.stop("drain")
    assert [stage.outcome(pod).result for pod in "ab"] == ["stopped", "left"]
    job.begin("a")
    job.finish(1)
