"""A step whose gradients are not finite is traced to a machine or to its batch."""

from elasticjob.controller.planning.snapshot import Problem
from elasticjob.protocol import causes, records
from elasticjob.protocol.records import Outcome
from tests.support.managed_scene import ManagedScene

STEP = 100


def training(**spec):
    return ManagedScene(library=True, **spec).train(0, 1, 2).take_steps(2, in_place=True)


def undo(scene, sources=(), step=STEP):
    """Has all members report that step. They know its sources only if the operator has asked for those."""
    sources = sorted(sources, key=scene.members.index) if scene.order.traced_step == step else ()
    rank, pods = min(map(scene.members.index, sources), default=None), tuple(map(scene.name, sources))
    for worker in scene.members:
        scene.report(worker, "failed")
        outcome = Outcome(scene.status.round, "failed", rank, 1, "NaN", causes.NOT_FINITE, step=step, sources=pods)
        scene.write(records.OUTCOMES + scene.name(worker), outcome)
    return scene.wait(2)


def fail_on_machine(scene, worker=1):
    for _ in range(3):
        undo(scene, [worker])
    return scene


def fail_on_batch(scene, rank=1, step=STEP):
    for _ in range(3):
        undo(scene, [scene.members[rank]], step)
    return scene


def test_what_follows_a_machine_has_it_replaced_and_counts_no_failure():
    scene = fail_on_machine(training())
    assert scene.verdicts == ["StepRepeated", "StepRepeated", "NodeFaulty", None]
    assert (scene.members, scene.workers, scene.counters) == ([0, 2], [0, 2, 3], (0, 0))
    assert (scene.status.faulty_nodes, [f.node_name for f in scene.status.node_faults]) == (["node1"], ["node1"])
    assert [event.machine for event in scene.events if event.reason == "NodeFaulty"] == [None, "node1"]
    scene.step(STEP)
    assert (scene.wait(2).status.not_finite, scene.members) == (None, [0, 2])


def test_what_follows_a_batch_fails_the_job():
    scene = fail_on_batch(training())
    assert (scene.condition("Failed"), scene.counters, scene.status.faulty_nodes) == (("True", "NotFinite"), (0, 0), [])
    assert "step 100 are NaN or infinite on rank 1, on two machines" in scene.message("Failed")


def test_no_machine_is_blamed_if_all_are_sources():
    scene = undo(undo(training()), [0, 1, 2])
    assert ("no machine stands out" in scene.message("Failed"), scene.status.faulty_nodes) == (True, [])


def test_a_step_that_passes_when_it_is_repeated_blames_nothing():
    scene = undo(training())
    scene.step(STEP)
    assert (scene.wait(5).status.not_finite, scene.members, scene.status.faulty_nodes) == (None, [0, 1, 2], [])


def test_a_machine_that_is_seen_to_fail_once_is_only_avoided():
    scene = undo(undo(training()), [1])
    scene.step(STEP)
    assert (scene.wait(3).status.faulty_nodes, scene.status.avoided_nodes, scene.workers) == ([], ["node1"], [0, 1, 2])


def test_a_change_of_size_after_the_swap_proves_nothing():
    scene = undo(undo(training()), [1])
    scene.vanish(0)
    undo(scene.wait(15), [1])
    assert (scene.verdicts[-2], scene.status.faulty_nodes, scene.members) == ("StepRepeated", [], [1, 2])


def test_steps_are_skipped_and_counted_up_to_ten_in_a_row():
    scene = training(failurePolicy={"onNotFinite": "SkipStep"})
    for step in (STEP - 2, *range(STEP, STEP + 10)):
        fail_on_batch(scene, step=step)
        assert scene.order.skipped_steps[-1] == step
        scene.step(step)
        scene.wait()
    skipped = scene.status.skipped_steps
    assert (skipped.count, skipped.latest[0], scene.status.faulty_nodes) == (11, STEP - 2, [])
    assert "The 10 steps before it were skipped" in fail_on_batch(scene, step=STEP + 10).message("Failed")


def test_no_step_is_skipped_without_a_source_or_behind_one_that_was():
    skipping = {"failurePolicy": {"onNotFinite": "SkipStep"}}
    assert "so it is not skipped" in undo(undo(training(**skipping))).message("Failed")
    assert "has gone back" in fail_on_batch(fail_on_batch(training(**skipping)), step=STEP - 5).message("Failed")


def test_a_job_that_needs_the_machine_goes_back_to_it_only_after_reset_after_seconds():
    scene = fail_on_machine(training(minNodes=3, failurePolicy={"resetAfterSeconds": 100}))
    scene.change(3, problem=Problem("Unschedulable", "no room", False))
    assert scene.wait(90).status.faulty_nodes == ["node1"]
    assert scene.wait(20).status.faulty_nodes == []
