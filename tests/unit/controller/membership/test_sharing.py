"""Surplus pods, and the gang timeout."""

import pytest

from elasticjob.controller.children import worker
from elasticjob.controller.planning.decision import Create
from elasticjob.controller.planning.snapshot import Phase, Problem
from elasticjob.controller.settings import AgentSettings
from tests.support.managed_scene import ManagedScene
from tests.support.scene import TorchrunScene

NO_ROOM = Problem("Unschedulable", "0/3 nodes are available", needs_a_person=False)
SURPLUS = {"surplusPriorityClassName": "low"}
GANG = {"gangTimeoutSeconds": 30}


def surplus(scene):
    return [number for number, entry in zip(scene.workers, scene.status.workers, strict=True) if entry.surplus]


@pytest.mark.parametrize(
    ("spec", "classes"),
    [
        ({}, ["own"] * 4),
        ({"scheduling": SURPLUS}, ["own", "own", "low", "low"]),
        ({"scheduling": SURPLUS, "allowedNodes": [3, 4]}, ["own", "own", "own", "low"]),
    ],
)
def test_only_pods_above_the_fewest_that_can_train_get_the_class(spec, classes):
    scene = ManagedScene(maxNodes=4, pod={"priorityClassName": "own", "priority": 7}, **spec).wait(1)
    pods = [worker.pod(scene.job, scene.name(number), "10.0.0.1", AgentSettings())["spec"] for number in scene.workers]
    assert [(pod["priorityClassName"], "priority" in pod) for pod in pods] == [(c, c == "own") for c in classes]


def test_a_replacement_takes_the_place_of_the_pod_that_was_lost_and_the_surplus_leaves_first():
    scene = ManagedScene(maxNodes=4, scheduling=SURPLUS).train(0, 1, 2, 3)
    scene.vanish(0, 2)
    scene.wait(15).join(4, 5)
    assert (scene.wait(2).members, surplus(scene)) == ([1, 3, 4, 5], [3, 5])
    scene.edit(replicas=2)
    assert scene.wait(2).members == [1, 4]


def test_a_refused_surplus_pod_does_not_hold_up_the_minimum():
    scene = ManagedScene(replicas=2, scheduling=SURPLUS).train(0, 1)
    scene.refusal = Problem("CreateRefused", "no PriorityClass with name low was found")
    scene.edit(replicas=3)
    scene.wait().vanish(0)
    created = [action.child.name for action in scene.reconcile().actions if isinstance(action, Create)]
    assert created == [scene.name(3), scene.name(2)]


def test_raising_the_minimum_replaces_surplus_pods_one_at_a_time():
    scene = ManagedScene(minNodes=1, maxNodes=4, scheduling=SURPLUS).train(0, 1, 2, 3)
    scene.edit(min_nodes=3)
    assert (scene.wait(30).members, surplus(scene)) == ([0, 1, 2], [1, 2])
    scene.join(4)
    assert (scene.wait(30).members, surplus(scene)) == ([0, 1, 4], [1])
    scene.join(5)
    assert (scene.wait(30).members, surplus(scene), scene.counters) == ([0, 1, 4, 5], [1], (0, 0))


@pytest.mark.parametrize("kind", [ManagedScene, TorchrunScene])
def test_a_job_with_part_of_its_minimum_frees_it_and_tries_again(kind):
    scene = kind(scheduling=GANG).wait(1.5)
    scene.start(0)
    scene.change(1, problem=NO_ROOM)
    assert scene.wait(30).workers == [0, 1, 2]
    assert (scene.wait(2).workers, scene.condition("Running")) == ([], ("False", "GangTimeout"))
    assert all(scene.pods[scene.name(number)].deleting for number in range(3))
    scene.clear_deleted_pods()
    assert (scene.wait(35).workers, scene.counters, scene.status.nodes_freed) == ([3, 4, 5], (0, 0), None)
    assert [event.reason for event in scene.events].count("GangTimeout") == 1


def test_it_also_gives_way_after_it_has_trained():
    scene = ManagedScene(maxNodes=2, scheduling=GANG).train(0, 1)
    scene.vanish(1)
    scene.wait().change(2, problem=NO_ROOM)
    assert scene.wait(32).workers == []


@pytest.mark.parametrize("placed", [0, 2], ids=["it holds nothing", "its minimum is pulling images"])
def test_it_keeps_its_place_in_the_queue_when_giving_way_would_help_nobody(placed):
    scene = ManagedScene(scheduling=GANG).wait(1)
    for number in range(3):
        scene.change(number, **{"phase": Phase.CREATING} if number < placed else {"problem": NO_ROOM})
    assert scene.wait(100).workers == [0, 1, 2]


@pytest.mark.parametrize("seed", range(10))
def test_two_jobs_that_give_way_at_the_same_moment_do_not_collide_for_ever(seed):
    scenes = [ManagedScene(minNodes=2, maxNodes=2, scheduling=GANG) for _ in "ab"]
    for number, scene in enumerate(scenes):
        scene.job.metadata.uid = f"{seed}{number}cdef"

    def schedule_in_turns():
        for scene in scenes:
            scene.clear_deleted_pods()
        held = sum(pod.phase is Phase.CREATING for scene in scenes for pod in scene.pods.values())
        for index in range(2):
            for scene in scenes:
                if (pod := scene.workers[index:] and scene.pods.get(scene.name(scene.workers[index]))) and not pod.node:
                    scene.change(
                        pod.name, **{"problem": NO_ROOM} if held == 2 else {"phase": Phase.CREATING, "node": "n"}
                    )
                    held = min(held + 1, 2)

    for _ in range(300):
        for scene in scenes:
            scene.wait()
        schedule_in_turns()
    assert sorted(sum(pod.node == "n" for pod in scene.pods.values()) for scene in scenes) == [0, 2]


def test_the_last_holder_of_the_state_is_not_preempted_by_its_own_jobs_replacement():
    scene = ManagedScene(minNodes=1, maxNodes=2, scheduling=SURPLUS).train(0, 1)
    scene.vanish(0)
    assert (scene.wait(30).members, surplus(scene)) == ([1], [1, 2])
    scene.join(2)
    assert (scene.wait(30).members, scene.workers, surplus(scene)) == ([1], [1, 3], [1])


def test_scaling_down_keeps_a_surplus_that_trains_over_a_minimum_that_waits():
    scene = ManagedScene(minNodes=1, maxNodes=3, scheduling=SURPLUS).train(0, 1, 2)
    scene.vanish(0)
    scene.wait(15).edit(replicas=1)
    assert (scene.wait(30).workers, scene.members) == ([1], [1])


def test_the_last_holder_is_not_replaced_until_another_pod_has_the_state():
    scene = ManagedScene(minNodes=1, maxNodes=2, scheduling=SURPLUS, library=True).train(0, 1)
    scene.edit(min_nodes=2)
    scene.vanish(0)
    scene.wait(15).join(2)
    scene.wait(5).join(3)
    assert (scene.wait(15).members, surplus(scene), scene.lost_its_state) == ([2, 3], [], False)


@pytest.mark.parametrize(("saved_step", "kept"), [(None, [0]), (6, [0]), (7, [])])
def test_a_gang_timeout_keeps_one_holder_unless_the_state_is_saved(saved_step, kept):
    scene = ManagedScene(minNodes=3, scheduling=GANG, library=True).train(0, 1, 2)
    scene.vanish(2)
    scene.wait(15).change(3, problem=NO_ROOM)
    for holder in (0, 1):
        scene.update(holder, state_step=7, saved_step=saved_step)
    assert scene.wait(31).workers == kept
