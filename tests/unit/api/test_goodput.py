import pytest

from elasticjob.api import goodput
from elasticjob.controller.progress.timeline import HISTORY_LENGTH
from elasticjob.protocol import records
from tests.support.managed_scene import ManagedScene


@pytest.fixture
def scene():
    return ManagedScene().train(0, 1, 2)


def spent(scene):
    found = goodput.time_spent(scene.job, scene.now)
    return found.active_seconds, found.stall_seconds


def test_there_is_none_before_the_first_round_and_all_of_an_undisturbed_one(scene):
    assert goodput.time_spent(ManagedScene().wait(60).job, scene.now).goodput is None
    assert goodput.time_spent(scene.wait(60).job, scene.now).goodput == 1


def test_a_silent_node_costs_the_time_until_it_is_noticed_unless_the_library_measured_the_stall(scene):
    scene.silent.add(0)
    assert spent(scene.wait(60))[1] == 10.5
    scene.take_steps(5).silent.add(1)
    scene.edit(min_nodes=1)
    scene.wait(11).write(records.PROGRESS, records.Progress(3, 15, in_place=True, stall_ms=12_250))
    assert spent(scene.wait())[1] == 12.25


def test_waiting_for_room_counts_as_it_passes_and_a_suspension_does_not(scene):
    scene.vanish(1, 2)
    active, stall = spent(scene.wait())
    assert spent(scene.wait(100)) == (active + 100, stall + 100)
    scene.edit(suspend=True)
    assert spent(scene.wait()) == spent(scene.wait(100)) == (active + 100.5, stall + 100.5)
    scene.edit(suspend=False)
    assert spent(scene.wait(5.5))[1] == pytest.approx(105.5, abs=1)  # conditions have whole seconds


def test_rounds_that_the_history_forgets_still_count(scene):
    started = scene.status.history[0].start_time
    scene.edit(allowed_nodes=[2])
    for number in range(HISTORY_LENGTH + 5):
        scene.edit(allowed_nodes=[2 + number % 2])
        scene.wait(5)
    assert spent(scene) == ((scene.now - started).total_seconds(), 0.5 * (HISTORY_LENGTH + 5))


def test_the_pace_leaves_out_the_stalls(scene):
    for step in range(2, 50, 2):
        scene.step(step)
        scene.wait(1)
    scene.vanish(0)
    scene.wait(40).step(50)
    assert scene.wait().status.progress.steps_per_second == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize(("resumed_from", "lost"), [(0, 200), (150, 50), (200, 0), (None, None)])
def test_a_restarted_script_loses_its_start_up_and_the_steps_that_it_repeats(scene, resumed_from, lost):
    scene.wait(50).take_steps(100, resumed_from=0).edit(replicas=2)
    scene.wait(20).take_steps(100, resumed_from=resumed_from)
    latest = scene.status.history[-1]
    assert (latest.steps_lost, latest.stall_seconds) == (lost, pytest.approx(20, abs=1))
    assert spent(scene) == pytest.approx((220, 20 + (lost or 0) / 2), abs=1)
    assert scene.wait(10).status.progress.step == 400 - (lost or 0)
    warnings = [event.message for event in scene.events if event.reason == "StartedOver"]
    assert ["200 steps must be repeated. Save checkpoints" in text for text in warnings] == [True] * (lost == 200)


def test_rounds_without_a_step_and_a_suspension_count_each_second_once(scene):
    scene.take_steps(100)
    for nodes in (2, 3, 2):
        scene.edit(allowed_nodes=[nodes])
        active, stall = spent(scene.wait(10))
        assert active - stall == pytest.approx(100, abs=1)
    scene.take_steps(50).edit(allowed_nodes=[3])
    scene.wait(10).edit(suspend=True)
    assert spent(scene.wait(500)) == pytest.approx((190, 40), abs=2)
    scene.vanish(0, 1, 2)
    scene.edit(suspend=False)
    assert spent(scene.wait(1).train(3, 4, 5).take_steps(10)) == pytest.approx((212, 52), abs=2)


def test_the_time_before_the_first_step_is_left_out_whichever_round_takes_it(scene):
    scene.wait(100).edit(replicas=2)
    assert spent(scene.wait(50).take_steps(10)) == pytest.approx((10, 0), abs=0.5)
