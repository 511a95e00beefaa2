"""How rounds and jobs end, under the Managed launcher."""

from dataclasses import replace

import pytest

from elasticjob.api.spec import FailureRule
from elasticjob.controller.failures.policy import action_for
from elasticjob.controller.planning.snapshot import Problem
from elasticjob.protocol import records
from elasticjob.protocol.records import Progress
from tests.support.managed_scene import BROKEN_CONNECTION, ManagedScene

IN_A_SHELL = {"command": ["bash", "-c", "torchrun train.py && upload"]}


def rule(action, operator, *values):
    return {"action": action, "onExitCodes": {"operator": operator, "values": list(values)}}


@pytest.fixture
def scene():
    rules = [rule("FailJob", "In", 42), rule("Ignore", "In", 75)]
    return ManagedScene(failurePolicy={"rules": rules}).train(0, 1, 2)


def succeed(scene, *workers):
    for worker in workers:
        scene.report(worker, "succeeded")
    return scene.wait()


@pytest.mark.parametrize(("code", "action"), [(1, "Count"), (2, "Ignore"), (3, "FailJob"), (None, "Count")])
def test_the_first_matching_rule_decides(code, action):
    rules = [rule("Count", "In", 1), rule("Ignore", "In", 1, 2), rule("FailJob", "NotIn", 1)]
    assert action_for([FailureRule.model_validate(r) for r in rules], code) == action


def test_it_succeeds_when_every_member_has_and_their_containers_have_exited(scene):
    assert succeed(scene, 0, 1, 2).order.stop == "exit"
    assert scene.status.state == "Running"
    for worker in (0, 1, 2):
        scene.exit(worker, 0)
    assert scene.wait().status.state == "Succeeded"


def test_rank_0s_final_write_is_not_interrupted_by_a_join_a_loss_or_the_progress_timeout():
    scene = ManagedScene(maxNodes=4, failurePolicy={"progressTimeoutSeconds": 60}).train(0, 1, 2)
    succeed(scene, 1, 2)
    scene.join(3)
    scene.silent.add(1)
    scene.vanish(2)
    assert (scene.wait(900).order.stop, scene.counters) == (None, (0, 0))
    assert succeed(scene, 0).wait(11).status.state == "Succeeded"
    assert not scene.agents[3].running


def test_one_clean_exit_among_a_nodes_processes_stops_growth():
    scene = ManagedScene().train(0, 1)
    scene.update(0, finishing=True)
    scene.join(2)
    assert scene.wait(60).verdicts == [None]


def test_finished_members_run_again_if_rank_0_then_fails(scene):
    succeed(scene, 1, 2)
    scene.report(0, "failed", 1, "OSError: disk full")
    assert (scene.wait(2).members, scene.counters, scene.status.round) == ([0, 1, 2], (1, 0), 2)


def test_success_that_crosses_a_drain_order_still_counts(scene):
    scene.busy.update((0, 1, 2))
    scene.edit(min_nodes=4, max_nodes=4)
    scene.wait()
    assert succeed(scene, 0, 1, 2).wait(11).status.state == "Succeeded"


def test_what_follows_torchrun_in_a_shell_is_waited_for_and_may_fail():
    scene = succeed(ManagedScene(container=IN_A_SHELL).train(0, 1, 2), 0, 1, 2)
    scene.silent.update((0, 1, 2))
    assert scene.wait(600).status.state == "Running"
    scene.exit(0, 3, "upload failed")
    assert (scene.wait().counters, scene.workers) == ((1, 0), [3, 4, 5])
    scene.clear_deleted_pods()
    assert scene.train(3, 4, 5).status.round == 2


def test_the_root_cause_is_awaited_when_its_peers_report_first(scene):
    scene.report(0, "failed", 1, BROKEN_CONNECTION)
    assert scene.wait(2).order.stop is None
    scene.report(2, "failed", 42, "Traceback\nSystemError: bad config")
    assert scene.wait(1).condition("Failed") == ("True", "FailurePolicyRule")
    assert (scene.status.last_failure.pod_name, scene.status.last_failure.exit_code) == (scene.name(2), 42)


@pytest.mark.parametrize("peers_say", [BROKEN_CONNECTION, "an error that we don't know"])
def test_a_lost_member_excuses_its_peers_and_no_rule_fires(scene, peers_say):
    scene.silent.add(1)
    scene.report(0, "failed", 42, peers_say)
    assert (scene.wait(11).counters, scene.members, scene.verdicts) == ((0, 1), [0, 2], ["NodeEvicted", None])


def test_a_killed_container_is_the_cause_of_its_peers_errors(scene):
    scene.report(0, "failed", 1, BROKEN_CONNECTION)
    scene.wait(1).exit(1, 137, reason="OOMKilled")
    assert (scene.wait(2).counters, scene.members) == ((1, 0), [0, 2])
    assert scene.status.last_failure.message == "exit code 137 (OOMKilled)"


def test_an_ignored_failure_is_retried_for_free(scene):
    scene.report(0, "failed", 75)
    assert (scene.wait(3).counters, scene.verdicts) == ((0, 0), ["FailureIgnored", None])


def test_back_off_keeps_the_pods_and_tells_the_script_its_count(scene):
    for worker in (0, 1):
        scene.report(worker, "failed", 1)
        scene.wait(2)
    assert (scene.wait(3).condition("Running"), scene.workers) == (("False", "BackingOff"), [0, 1, 2])
    assert (scene.wait(2).order.restarts, scene.order.max_restarts) == (2, 6)


def test_a_node_that_fails_twice_is_shunned_until_the_job_cannot_do_without_it(scene):
    for _ in range(2):
        scene.report(1, "failed", 1, "RuntimeError: uncorrectable ECC error")
        scene.wait(7)
    assert (scene.status.faulty_nodes, scene.members, scene.workers) == (["node1"], [0, 2], [0, 2, 3])
    assert scene.pods[scene.name(1)].halted

    scene.change(3, problem=Problem("Unschedulable", "no room", False))
    assert scene.wait(5).status.faulty_nodes == ["node1"]
    scene.delete(0)
    scene.wait().change(4, problem=Problem("Unschedulable", "no room", False))
    assert (scene.wait(2).status.faulty_nodes, scene.workers) == ([], [2, 5, 6])


def test_no_node_is_shunned_for_a_failure_that_others_share(scene):
    for _ in range(2):
        for worker in (1, 2):
            scene.report(worker, "failed", 1, "ValueError")
        scene.wait(7)
    assert (scene.counters, scene.status.faulty_nodes) == ((2, 0), [])


def test_a_hang_is_dumped_counted_and_restarted():
    scene = ManagedScene(failurePolicy={"progressTimeoutSeconds": 30}).train(0, 1, 2)
    for step in range(1, 5):
        scene.wait(15).step(step)
    assert scene.wait(29).order.stop is None
    assert scene.wait(1).order.stop == "dump"
    assert (scene.wait(1).counters, scene.status.round) == ((1, 0), 2)
    assert "progressTimeoutSeconds" in scene.status.last_failure.message


def test_progress_is_written_at_a_bounded_rate_and_carried_into_the_next_round(scene):
    written = set()
    for step in range(1, 61):
        scene.step(step)
        written.add(scene.wait().status.progress.step)
    assert written == {1, 21, 41}
    scene.delete(2)
    assert scene.wait(1).order.steps == 60


def test_the_librarys_progress_has_a_total_a_stall_and_steps_lost_and_may_go_back(scene):
    scene.write(records.PROGRESS, Progress(1, 50, in_place=True, total=80))
    assert (scene.wait().status.progress.step, scene.status.progress.total) == (50, 80)
    scene.edit(replicas=2)
    assert scene.wait(2).order.steps == 50
    scene.write(records.PROGRESS, Progress(2, 41, in_place=True, total=80, lost=10, stall_ms=250))
    figures = [(past.steps_lost, past.stall_seconds) for past in scene.wait().status.history]
    assert (scene.status.progress.step, figures) == (41, [(0, None), (10, 0.25)])
    scene.write(records.PROGRESS, Progress(1, 50, in_place=True, total=80))  # from a node that was evicted
    assert scene.wait(20).status.progress.step == 41


def test_a_lost_state_fails_the_job_at_once(scene):
    scene.report(
        0, "failed", 1, "Traceback (most recent call last):\nelasticjob.StateLost: Give State a folder.", "state_lost"
    )
    assert scene.wait(2).condition("Failed") == ("True", "StateLost")
    assert scene.message("Failed").endswith("Give State a folder.")


@pytest.mark.parametrize("peer_says", [(1, BROKEN_CONNECTION), (134, "")])
def test_an_error_in_the_step_that_a_resize_waits_for_is_counted_once(scene, peer_says):
    scene.busy = {0, 1, 2}
    scene.edit(replicas=2)
    scene.wait().report(1, "failed", *peer_says)
    assert scene.wait().counters == (0, 0)
    scene.report(0, "failed", 1, "ValueError: NaN")
    assert (scene.wait(3).counters, scene.verdicts) == ((1, 0), ["WorkerFailed", None])


def test_an_image_that_the_agent_cannot_use_fails_the_job_at_once():
    scene = ManagedScene().wait(1)
    scene.exit(0, 78, "a warning\nelasticjob: UnsupportedTorch: The image has torch 1.13.1.\n")
    assert scene.wait().condition("Failed") == ("True", "UnsupportedTorch")
    assert scene.message("Failed") == "The image has torch 1.13.1."


def test_a_job_that_ended_while_the_operator_was_down_succeeds_although_its_pod_is_gone():
    scene = ManagedScene(minNodes=1, maxNodes=1).train(0)
    scene.report(0, "succeeded")
    scene.vanish(0)
    scene.restart_operator()
    scene.reconcile(replace(scene.snapshot(), rendezvous=None))  # its first pass comes before etcd has answered
    assert (scene.wait(15).status.state, scene.status.pods_named) == ("Succeeded", 1)


def test_a_suspension_records_the_step_that_the_job_stops_at(scene):
    scene.write(records.PROGRESS, Progress(1, 258, in_place=True))
    scene.wait().edit(suspend=True)
    scene.wait(2).write(records.PROGRESS, Progress(1, 326, in_place=True))
    scene.vanish(0, 1, 2)
    assert (scene.wait(11).status.progress.step, scene.status.rendezvous) == (326, None)
