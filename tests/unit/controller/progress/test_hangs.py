"""Progressing, and who is blamed for a hang."""

import pytest

from elasticjob.api import goodput
from elasticjob.protocol.records import Place
from tests.support.managed_scene import ManagedScene

LINE = "/app/train.py:17 in read_from_nfs"
HUNG = {0: Place(0, "waiting", 9, "/app/train.py:30 in train"), 1: Place(1, "stuck", 8, LINE)}


@pytest.fixture
def scene():
    return ManagedScene().train(0, 1, 2).take_steps(60)


def hang(scene, places=HUNG):
    for worker, place in places.items():
        scene.tell(worker, places=(place,))
    return scene


def warnings(scene, reason):
    return [event.message for event in scene.events if event.reason == reason and event.warning]


def test_a_hang_shows_within_a_minute_with_its_rank_and_line_and_only_reports(scene):
    assert hang(scene).wait(25).condition("Progressing") == ("True", "Stepping")
    assert scene.wait(10).condition("Progressing") == ("False", "Hung")
    (suspect,) = scene.wait(85).status.suspects
    assert (suspect.rank, suspect.pod_name, suspect.node_name, suspect.reason) == (1, scene.name(1), "node1", "Hung")
    assert suspect.message == f"Rank 1 is at {LINE}, while others wait in a collective."
    (event,) = warnings(scene, "Hung")
    assert LINE in event
    assert (scene.status.progress.steps_per_second, scene.verdicts, scene.counters) == (0, [None], (0, 0))
    assert goodput.time_spent(scene.job, scene.now).goodput == pytest.approx(1 / 3, abs=0.01)


def test_a_hang_that_ends_leaves_no_suspect_and_stays_lost(scene):
    hang(scene).wait(60).restart_operator()
    assert scene.wait(10).condition("Progressing") == ("False", "Hung")
    scene.take_steps(30)
    assert (scene.condition("Progressing"), scene.status.suspects) == (("True", "Stepping"), None)
    assert scene.status.progress.steps_per_second == pytest.approx(2, rel=0.1)
    assert goodput.time_spent(scene.job, scene.now).stall_seconds == pytest.approx(70, abs=1)


def test_ranks_that_are_all_alike_are_no_suspects(scene):
    hang(scene, {rank: Place(rank, "stuck", 5, LINE) for rank in range(3)}).wait(40)
    assert f"All ranks are at {LINE}, so none is a suspect." in scene.message("Progressing")
    assert scene.status.suspects is None


def test_an_evaluation_is_no_hang_unless_a_rank_is_frozen(scene):
    hang(scene, {0: Place(0, "working", where="evaluating"), 1: Place(1, "waiting")}).wait(500)
    assert scene.condition("Progressing") == ("True", "BetweenSteps")
    assert (scene.status.progress.steps_per_second, goodput.time_spent(scene.job, scene.now).goodput) == (0, 1)
    hang(scene, {2: Place(2, "frozen")}).wait()
    assert [(suspect.rank, "frozen" in suspect.message) for suspect in scene.status.suspects] == [(2, True)]


def test_long_steps_and_a_first_step_get_the_time_that_they_need():
    scene = ManagedScene().train(0, 1, 2).wait(1000)
    assert scene.condition("Progressing") is None
    scene.take_steps(500, each=100)
    assert scene.wait(890).condition("Progressing") == ("True", "Stepping")
    assert not warnings(scene, "Hung")
    assert scene.wait(120).condition("Progressing") == ("False", "Hung")


def test_a_start_that_takes_far_longer_than_the_first_is_a_hang(scene):
    scene.edit(replicas=2)
    assert scene.wait(100).condition("Progressing") is None
    assert hang(scene).wait(30).condition("Progressing") == ("False", "Hung")
    assert scene.take_steps(10).status.history[-1].stall_seconds == pytest.approx(130, abs=1)
    assert goodput.time_spent(scene.job, scene.now).stall_seconds == pytest.approx(130, abs=1)


def test_a_hang_is_reported_even_if_no_rank_gives_its_place():
    scene = ManagedScene().train(0, 1, 2).take_steps(60)
    assert "No rank has reported its stack." in scene.wait(40).message("Progressing")


def test_a_progress_timeout_names_its_suspect_and_replaces_that_pod():
    scene = hang(ManagedScene(failurePolicy={"progressTimeoutSeconds": 20}).train(0, 1, 2).take_steps(10)).wait(25)
    failure = scene.status.last_failure
    assert (failure.rank, failure.pod_name, failure.node_name) == (1, scene.name(1), "node1")
    assert failure.message.startswith(f"No optimizer step for progressTimeoutSeconds (20). Rank 1 is at {LINE}")
    assert (scene.workers, scene.status.avoided_nodes, scene.counters) == ([0, 2, 3], ["node1"], (1, 0))


def test_the_back_off_after_a_timeout_without_a_suspect_reads_as_a_sentence():
    scene = ManagedScene(failurePolicy={"progressTimeoutSeconds": 20}).train(0, 1, 2)
    while scene.status.failures < 2:
        scene.wait()
    assert " after a failure: No optimizer step for progressTimeoutSeconds (20). " in scene.message("Running")


def test_a_script_that_is_ending_hangs_only_if_a_rank_is_left_in_a_collective(scene):
    scene.update(2, finishing=True)
    assert hang(scene, {0: Place(0, "stuck", 9, LINE)}).wait(100).condition("Progressing") == ("True", "BetweenSteps")
    assert hang(scene, {1: Place(1, "waiting", 10, LINE)}).wait().condition("Progressing") == ("False", "Hung")


def test_a_hang_stays_lost_if_the_script_takes_a_step_as_it_is_drained(scene):
    hang(scene).wait(100).busy.add(0)
    scene.edit(replicas=2)
    scene.wait().step(121)
    assert goodput.time_spent(scene.wait().job, scene.now).stall_seconds == pytest.approx(101, abs=1)
