"""New pods that fail before they have trained, in jobs that need them and in jobs that don't."""

import pytest

from elasticjob.controller.planning.snapshot import Phase
from elasticjob.protocol import records
from elasticjob.protocol.records import Place
from tests.support.managed_scene import BROKEN_CONNECTION, ManagedScene
from tests.support.scene import TorchrunScene

NO_RETRY = {"backoffLimit": 0, "rules": [{"action": "FailJob", "onExitCodes": {"operator": "In", "values": [42]}}]}
REJECTED = "its node rejected it (UnexpectedAdmissionError: no healthy devices present)"


def training(**spec):
    """Two nodes of three, where any failure that is counted would end the job."""
    return ManagedScene(**{"failurePolicy": NO_RETRY} | spec).train(0, 1).take_steps(2)


def new_pods(scene):
    pods = ((worker, scene.pods.get(scene.name(worker))) for worker in scene.workers)
    return [worker for worker, pod in pods if pod and pod.phase is Phase.UNSCHEDULED]


def until_new_pod(scene):
    """Returns the worker, and how long the job has taken to ask for it."""
    began = scene.clock
    while not new_pods(scene):
        assert scene.wait().clock - began < 1000, scene.status.conditions
    return new_pods(scene)[0], scene.clock - began


def reject(scene, pod):
    scene.change(pod, phase=Phase.ENDED, node="bad", active=False, disruption=REJECTED)
    return scene.wait()


BEFORE_JOINING = {
    "init container": lambda scene, new: scene.exit(new, 1, "ERROR: No matching distribution", "init container pip"),
    "FailJob rule": lambda scene, new: scene.exit(new, 42),
    "exit code 0": lambda scene, new: scene.exit(new, 0),
    "other torch": lambda scene, new: scene.exit(new, 78, "elasticjob: UnsupportedTorch: The image has torch 1.13."),
    "bad record": lambda scene, new: scene.write(records.MEMBERS + scene.name(new), b"garbage"),
}


@pytest.mark.parametrize("fault", BEFORE_JOINING)
def test_a_pod_that_the_job_does_not_need_fails_to_start_and_the_job_trains_on(fault):
    scene = training()
    scene.start(2)
    BEFORE_JOINING[fault](scene, 2)
    assert (scene.wait(4).status.state, scene.verdicts, scene.counters) == ("Running", [None], (0, 0))
    assert (scene.condition("Degraded"), scene.status.avoided_nodes) == (("True", "BackingOff"), ["node2"])
    assert f"pod {scene.name(2)} could not start on node2" in scene.message("Degraded")
    assert not scene.pods[scene.name(2)].deleting, "it is kept for its log"


def test_the_same_holds_under_torchrun():
    scene = TorchrunScene(failurePolicy={"backoffLimit": 0}).train(0, 1)
    scene.exit(2, 1, reason="init container pip")
    assert (scene.wait(3).status.state, scene.counters) == ("Running", (0, 0))


def test_the_wait_doubles_and_is_forgotten_when_a_pod_has_trained():
    scene, waits = training(), []
    for _ in range(4):
        new, waited = until_new_pod(scene)
        waits.append(round(waited))
        scene.exit(new, 1)
        scene.wait()
    assert waits == [0, 10, 20, 40]
    scene.join(until_new_pod(scene)[0])
    assert scene.wait(3).status.failed_starts.count == 4
    assert (scene.take_steps(2).status.failed_starts, scene.status.nodes) == (None, 3)


def test_pods_that_fail_together_count_once_and_a_lost_member_is_replaced_meanwhile():
    scene = ManagedScene(minNodes=1, maxNodes=5).train(0, 1)
    for worker in (2, 3, 4):
        scene.exit(worker, 1)
    assert (scene.wait().status.failed_starts.count, scene.workers) == (1, [0, 1])
    scene.delete(1)
    assert scene.wait().workers == [0, 5]


def test_a_pod_that_fails_between_two_rounds_is_not_counted_either():
    scene = training()
    scene.busy.add(0)
    scene.edit(replicas=3, min_nodes=1, allowed_nodes=[1, 3])
    scene.wait().exit(2, 1)
    assert (scene.wait(2).verdicts, scene.counters) == (["Resized"], (0, 0))


def crash(scene):
    scene.report(0, "failed", 1, BROKEN_CONNECTION)
    scene.report(2, "failed", 1, "Traceback\nModuleNotFoundError: No module named 'peft'")


IN_ITS_FIRST_ROUND = {
    "exception": crash,
    "killed": lambda scene: scene.exit(2, 137, reason="OOMKilled"),
    "hang": lambda scene: [scene.tell(w, places=(Place(w, "frozen" if w == 2 else "waiting"),)) for w in range(3)],
}


@pytest.mark.parametrize("library", [False, True])
@pytest.mark.parametrize("fault", IN_ITS_FIRST_ROUND)
def test_a_newcomer_that_fails_before_its_first_step_is_dropped_and_the_others_go_on(fault, library):
    scene = training(library=library, failurePolicy={"backoffLimit": 0, "progressTimeoutSeconds": 25})
    scene.join(2)
    assert scene.wait(3).members == [0, 1, 2]
    IN_ITS_FIRST_ROUND[fault](scene)
    assert (scene.wait(24).status.state, scene.members, scene.counters) == ("Running", [0, 1], (0, 0))


@pytest.mark.parametrize("case", ["it has trained", "a member fails too", "it is needed", "wrong training"])
def test_a_newcomers_failure_is_the_jobs_own_in_these_cases(case):
    scene = training()
    if case == "it is needed":
        scene.delete(1)
    scene.join(2)
    scene.wait(3).take_steps(2 * (case == "it has trained"))
    if case == "a member fails too":
        scene.report(0, "failed", 1, "ValueError")
    scene.report(2, "failed", 1, "ValueError", cause="state_lost" if case == "wrong training" else "own")
    assert scene.wait(2).status.state == "Failed"


def test_a_pod_that_the_job_needs_still_counts():
    scene = ManagedScene(minNodes=3, failurePolicy=NO_RETRY).train(0, 1)
    scene.exit(2, 1, reason="init container pip")
    assert scene.wait(3).condition("Failed") == ("True", "BackoffLimitExceeded")


@pytest.mark.parametrize("fewest", [2, 3])
def test_a_machine_that_rejects_a_pod_is_avoided_and_is_tried_less_and_less_often(fewest):
    scene, waits = ManagedScene(minNodes=fewest).train(0, 1), []
    for _ in range(4):
        new, waited = until_new_pod(scene)
        waits.append(round(waited))
        assert reject(scene, new).status.avoided_nodes == ["bad"]
    assert (waits, scene.counters) == ([0, 10, 20, 40], (0, 0))
    assert "UnexpectedAdmissionError" in scene.message("Degraded")


def test_a_machine_that_rejects_etcd_is_avoided_and_is_not_tried_again_at_once():
    scene = ManagedScene().wait()
    assert (reject(scene, scene.etcd).status.avoided_nodes, scene.status.rendezvous_count) == (["bad"], 2)
    assert reject(scene, scene.etcd).wait(20).status.rendezvous_count == 2
    assert "UnexpectedAdmissionError" in scene.message("RendezvousReady")
    assert scene.wait(11).status.rendezvous_count == 3
