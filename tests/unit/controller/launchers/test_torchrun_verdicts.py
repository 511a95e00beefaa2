"""Success, failure and the budget, under the Torchrun launcher."""

import pytest

from elasticjob.controller.failures.budget import backoff_seconds
from elasticjob.controller.planning.children import Child, Kind
from elasticjob.controller.planning.decision import Delete, DeleteJob
from elasticjob.controller.planning.snapshot import Phase
from tests.support.scene import TorchrunScene

CRASH = "2030-01-01T00:00:05Z ValueError: bad\n2030-01-01T00:00:06Z E0101 00:00:06 failed (exitcode: 1) local_rank: 0"


@pytest.fixture
def scene():
    return TorchrunScene().train(0, 1, 2)


def test_it_succeeds_only_when_rank_0_has_ended_however_long_that_takes(scene):
    scene.succeed(1, 2)
    scene.wait(900)
    assert (scene.status.state, scene.counters, scene.workers) == ("Running", (0, 0), [0, 1, 2])
    scene.succeed(0)
    assert scene.wait().condition("Succeeded") == ("True", "Completed")


def test_commands_after_torchrun_may_take_their_time(scene):
    scene.state.closed = True
    scene.silent.update((0, 1, 2))
    assert scene.wait(600).counters == (0, 0)
    assert scene.workers == [0, 1, 2]


def test_a_node_that_is_waiting_when_the_others_finish_is_removed():
    scene = TorchrunScene().train(0, 1)
    scene.start(2)
    scene.join(2)
    scene.wait()
    scene.succeed(0, 1)
    assert scene.wait().status.state == "Succeeded"
    assert Delete(Child(Kind.POD, scene.name(2)), at_once=True) in scene.actions


def test_a_job_that_ran_entirely_while_the_operator_was_down_succeeds():
    scene = TorchrunScene().wait(1)
    scene.start(0, 1, 2)
    scene.form(0, 1, 2)
    scene.succeed(0, 1, 2)
    scene.restart_operator()
    assert scene.wait().status.state == "Succeeded"


def test_exit_0_of_the_others_is_no_success_if_rank_0_was_lost(scene):
    scene.succeed(1, 2)
    scene.wait()
    scene.delete(0)
    scene.wait()
    assert scene.train(3, 4, 5).counters == (0, 0)
    assert scene.status.state == "Running"


def test_a_crash_in_rank_0s_final_write_is_a_failure(scene):
    scene.join(0)  # the others have finished, and wait at the exit barrier
    scene.wait(46)
    assert (scene.counters, scene.verdicts, scene.workers) == ((1, 0), ["WorkerFailed"], [])


def test_a_rendezvous_that_is_closed_under_running_nodes_is_replaced(scene):
    old = scene.etcd
    scene.state.closed = True
    scene.wait(11)
    assert (scene.etcd != old, scene.counters, scene.status.state) == (True, (0, 0), "Recovering")


def test_a_finished_job_stays_finished(scene):
    scene.succeed(0, 1, 2)
    status = scene.wait().status
    scene.vanish(0, 1, 2)
    scene.edit(suspend=True, replicas=2, active_deadline_seconds=1)
    assert scene.wait(60).status == status


def test_the_first_retry_is_in_place_and_the_second_waits_with_new_pods(scene):
    scene.logs = {1: CRASH}
    assert scene.train(0, 1, 2).counters == (1, 0)
    assert (scene.status.last_failure.pod_name, scene.status.last_failure.rank) == (scene.name(1), 1)

    assert scene.train(0, 1, 2).counters == (2, 0)
    assert scene.pods[scene.name(1)].halted
    scene.clear_deleted_pods()
    assert scene.wait(4.5).workers == []
    assert scene.condition("Running") == ("False", "BackingOff")
    assert "ValueError: bad" in scene.message("Running")
    assert scene.wait().workers == [3, 4, 5]


def test_failures_while_the_operator_was_down_are_each_counted_once(scene):
    for _ in range(3):
        scene.form(0, 1, 2)
    for _ in range(2):
        scene.restart_operator()
        assert scene.wait().counters == (3, 0)


def test_containers_that_die_together_are_one_failure(scene):
    scene.exit(0, 137, reason="OOMKilled")
    scene.wait(1.5)
    scene.exit(1, 137, reason="OOMKilled")
    assert scene.wait(2).counters == (1, 0)
    assert scene.status.last_failure.message == "exit code 137 (OOMKilled)"


def test_a_crash_waits_for_silent_peers_whose_loss_would_excuse_it(scene):
    scene.silent.add(0)
    scene.wait()
    scene.exit(1, 1, "RuntimeError: Connection reset by peer")
    assert scene.wait(2).condition("Running") == ("False", "Restarting")
    assert scene.wait(10).counters == (0, 1)
    assert scene.workers == [2, 3, 4]


def test_pods_that_cannot_start_are_one_failure_for_each_attempt():
    scene = TorchrunScene(failurePolicy={"backoffLimit": 2}).wait(1)
    for failures in (1, 2, 3):
        for worker in scene.wait(10).workers:
            scene.exit(worker, 128, 'exec: "torchrun": executable file not found', "StartError")
        assert scene.wait().counters == (failures, 0)
    assert "executable file not found" in scene.message("Failed")


def test_a_launcher_that_could_not_reach_etcd_is_replaced_for_free():
    scene = TorchrunScene().wait(1)
    scene.exit(0, 1, "torch.distributed.elastic.rendezvous.api.RendezvousConnectionError: The connection failed")
    assert (scene.wait(10.5).workers, scene.counters) == ([1, 2, 3], (0, 0))


def test_one_pod_that_never_joins_is_replaced_without_stopping_the_others_or_being_charged():
    scene = TorchrunScene(failurePolicy={"joinTimeoutSeconds": 20}).train(0, 1)
    scene.start(2)
    scene.wait(20)
    assert (scene.workers, scene.counters, scene.verdicts) == ([0, 1, 3], (0, 0), [None])
    assert scene.status.avoided_nodes == ["node2"]


def test_a_pod_that_never_joins_is_charged_while_the_job_cannot_train_without_it():
    scene = TorchrunScene(failurePolicy={"joinTimeoutSeconds": 20}).wait(1.5)
    scene.start(0, 1)
    scene.join(0)
    assert (scene.wait(21).workers, scene.counters) == ([0, 2, 3], (1, 0))


def test_healthy_training_refills_the_budget_across_rounds_but_not_across_pauses():
    scene = TorchrunScene(failurePolicy={"resetAfterSeconds": 60}).train(0, 1, 2).train(0, 1, 2).wait(40)
    scene.edit(suspend=True)
    scene.wait(100)
    scene.edit(suspend=False)
    assert scene.train(3, 4, 5).wait(15).counters == (1, 0)
    assert scene.wait(10).counters == (0, 0)


def test_back_off_doubles_up_to_five_minutes():
    assert [backoff_seconds(n) for n in (1, 2, 3, 4, 7, 8, 10_000)] == [0, 5, 10, 20, 160, 300, 300]


def test_the_deadline_counts_from_the_last_resume():
    scene = TorchrunScene(activeDeadlineSeconds=30).train(0, 1, 2).wait(20)
    scene.edit(suspend=True)
    scene.wait(60)
    scene.edit(suspend=False)
    assert scene.train(3, 4).wait(25).condition("Failed") is None
    assert scene.wait(5).condition("Failed") == ("True", "DeadlineExceeded")
    assert [scene.pods[scene.name(worker)].halted for worker in (3, 4, 5)] == [True, True, False]
    assert scene.pods[scene.name(5)].deleting


def test_the_ttl_deletes_the_job_and_the_operator_wakes_for_it():
    scene = TorchrunScene(ttlSecondsAfterFinished=60).train(0, 1)
    scene.succeed(0, 1)
    assert scene.wait(30).reconcile().wake_in == pytest.approx(30, abs=1.5)
    assert DeleteJob() not in scene.actions
    assert DeleteJob() in scene.wait(31).actions


def test_conflicting_flags_fail_the_job_before_any_pod_exists():
    scene = TorchrunScene(container={"command": ["torchrun", "--standalone", "train.py"]}).wait(5)
    assert (scene.condition("Failed"), scene.pods) == (("True", "ConflictingFlags"), {})


def test_a_sidecar_is_stopped_after_success(scene):
    scene.succeed(0, 1, 2)
    scene.change(0, active=True)
    scene.wait(3)
    assert [(pod.halted, pod.deleting) for pod in scene.pods.values() if pod.phase is Phase.ENDED] == [
        (True, False),
        (False, False),
        (False, False),
    ]
