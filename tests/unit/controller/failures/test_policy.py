"""Which failures count, what they hold up, and for how long they are remembered."""

import json

import pytest

from elasticjob.protocol import records
from tests.support.managed_scene import BROKEN_CONNECTION, ManagedScene

IGNORE_75 = {"rules": [{"action": "Ignore", "onExitCodes": {"operator": "In", "values": [75]}}]}


def train_for(scene, seconds):
    for _ in range(seconds // 5):
        scene.wait(5).step(int(scene.clock))
    return scene


def test_a_back_off_holds_only_the_replacement_of_a_killed_container():
    scene = ManagedScene().train(0, 1, 2)
    for victim, backoff in ((2, 0), (3, 5), (4, 10)):
        scene.exit(victim, 137)
        assert (scene.wait(1.5).members, scene.status.state) == ([0, 1], "Running")
        assert (victim + 1 in scene.workers) == (backoff == 0)
        scene.wait(backoff + 1).join(victim + 1)
        assert scene.wait(2).members == [0, 1, victim + 1]
    assert scene.counters == (3, 0)


@pytest.mark.parametrize(
    ("prefix", "value"),
    [
        (records.OUTCOMES, {"round": 1, "result": "failed", "traceback": "ValueError: " + "\U0001f525" * 1500}),
        (records.OUTCOMES, {"round": "one"}),
        (records.MEMBERS, {"port": -1}),
    ],
    ids=["emoji from a released agent", "a malformed outcome", "a malformed registration"],
)
def test_a_bad_record_is_one_failure_of_its_member_and_no_outage(prefix, value):
    scene = ManagedScene().train(0, 1, 2)
    etcd = scene.etcd
    scene.silent.add(1)
    scene.write(prefix + scene.name(1), json.dumps({"version": 1} | value).encode())
    assert (scene.wait(60).counters, scene.members, scene.etcd) == ((1, 0), [0, 2], etcd)
    assert scene.status.last_failure.pod_name == scene.name(1)


@pytest.mark.parametrize("key", [records.PROGRESS, records.MEMBERS + "a-stranger", records.OUTCOMES + "x" * 500])
def test_a_bad_record_that_is_no_members_changes_nothing(key):
    scene = ManagedScene().train(0, 1, 2)
    status = scene.status
    scene.write(key, b"garbage")
    assert scene.wait(60).status == status


def test_newcomers_that_never_register_on_one_machine_do_not_fail_a_job_that_trains():
    scene = ManagedScene(failurePolicy={"joinTimeoutSeconds": 5}).train(0, 1)
    for newcomer in range(2, 10):
        scene.start(newcomer)
        scene.change(newcomer, node="bad")
        scene.wait(7)
    assert (scene.status.state, scene.counters, scene.verdicts) == ("Running", (0, 0), [None])
    assert scene.status.avoided_nodes == ["bad"]


def test_errors_on_one_machine_with_a_reset_between_them_are_unrelated():
    scene = ManagedScene(failurePolicy={"resetAfterSeconds": 30}).train(0, 1, 2)
    for _ in range(2):
        scene.report(1, "failed", 1, "ValueError")
        assert train_for(scene, 60).counters == (0, 0)
    assert (scene.status.faulty_nodes, scene.members) == ([], [0, 1, 2])


def test_a_faulty_machine_is_only_avoided_once_the_failures_are_reset():
    scene = ManagedScene(failurePolicy={"resetAfterSeconds": 30}).train(0, 1, 2)
    for _ in range(2):
        scene.report(1, "failed", 1, "ValueError")
        scene.wait(7)
    assert scene.status.faulty_nodes == ["node1"]
    assert (train_for(scene, 60).status.faulty_nodes, scene.status.avoided_nodes) == ([], ["node1"])


@pytest.mark.parametrize("steps_first", [True, False])
def test_time_without_steps_does_not_reset_the_failures(steps_first):
    policy = {"progressTimeoutSeconds": 120, "resetAfterSeconds": 120, "backoffLimit": 1}
    scene = ManagedScene(failurePolicy=policy).train(0, 1, 2)
    for _ in range(2):
        train_for(scene, 20 * steps_first).wait(125)
    assert scene.condition("Failed") == ("True", "BackoffLimitExceeded")


def test_the_pause_after_an_ignored_exit_code_gives_that_as_its_reason():
    scene = ManagedScene(failurePolicy=IGNORE_75).train(0, 1, 2)
    scene.exit(1, 75)
    message = scene.wait().message("Degraded")
    assert "ignore" in message
    assert "exit code 75" in message


def test_a_scripts_own_broken_connection_is_charged_to_its_rank():
    scene = ManagedScene().train(0, 1, 2)
    scene.report(0, "failed", 1, BROKEN_CONNECTION, cause="peer")
    scene.report(2, "failed", 1, "ConnectionResetError: [Errno 104] Connection reset by peer", cause="own")
    assert scene.wait(2).status.last_failure.pod_name == scene.name(2)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("spans", "failures"),
    [([(0, 40), (0, 40), (0, 40)], 3), ([(0, 40), (10, 50), (20, 55)], 3), ([(0, 40), (40, 80), (70, 130)], 1)],
    ids=["starts over", "gets a little further", "resumes"],
)
def test_only_new_steps_reset_the_failures(spans, failures, in_place):
    scene = ManagedScene(failurePolicy={"resetAfterSeconds": 30}).train(0, 1, 2)
    for first, last in spans:
        scene.take_steps(last - first, each=1, resumed_from=first, in_place=in_place)
        scene.report(0, "failed", 1, "PermissionError: final.pt")
        scene.wait(7)
    assert (scene.status.failures, scene.status.faulty_nodes) == (failures, [])


@pytest.mark.parametrize(("result", "rank"), [("succeeded", 2), ("succeeded", None), ("stopped", 5), ("failed", 5)])
def test_a_rank_that_exits_early_with_0_is_blamed_for_its_peers_errors_and_its_machine_is_not(result, rank):
    scene = ManagedScene().train(0, 1, 2)
    for failures in (1, 2):
        scene.report(0, "failed", 1, BROKEN_CONNECTION, cause="peer")
        scene.report(1, "failed", 1, BROKEN_CONNECTION, cause="peer")
        scene.report(2, result, cause="peer" * (result == "failed"), exited_rank=rank)
        failure = scene.wait(7).status.last_failure
        assert (scene.status.failures, failure.pod_name, failure.rank) == (failures, scene.name(2), rank)
    assert (failure.exit_code, scene.members) == (0, [0, 1, 2])
    assert failure.message.startswith("exit code 0 while other ranks still needed it\n")


def test_a_rank_that_has_finished_is_not_blamed_for_anothers_own_error():
    scene = ManagedScene().train(0, 1, 2)
    scene.report(2, "succeeded", exited_rank=2)
    scene.report(1, "failed", 1, BROKEN_CONNECTION, cause="peer")
    scene.report(0, "failed", 1, "OSError: disk full", cause="own")
    assert scene.wait(2).status.last_failure.pod_name == scene.name(0)
