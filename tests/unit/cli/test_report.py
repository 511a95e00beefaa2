"""What `status` and `logs` make of a job."""

import io
from datetime import timedelta

import pytest
from rich.console import Console

from elasticjob.api.status import Failure, Progress, Saved
from elasticjob.api.terms import Reason
from elasticjob.cli import advice, report
from elasticjob.cli.printing import plain
from elasticjob.client.logs import LogLine, RankHistory
from elasticjob.controller.planning.snapshot import Problem
from elasticjob.controller.planning.view import Outage
from elasticjob.protocol import causes, records
from elasticjob.protocol.records import Pace
from tests.support.managed_scene import ManagedScene
from tests.support.scene import TorchrunScene, make_job
from tests.unit.controller.queueing.queue_scene import QueueScene

HOSTILE = "[bold]:smile:[/oops] \x1b]0;title\x07\x1b[2J\x9b1m\u202e\x1b[31mred"


def shown(scene):
    console = Console(file=io.StringIO(), width=80)
    console.print(report.of_job(scene.job, scene.now))
    return console.file.getvalue()


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_a_job_that_lost_a_node_shows_its_progress_members_and_rounds():
    scene = ManagedScene().train(0, 1, 2)
    scene.silent.add(0)
    scene.wait(11).change(3, problem=Problem("Unschedulable", "0/3 nodes are available", needs_a_person=False))
    scene.wait(80).status.progress = Progress(step=250, total=1000, time=scene.now, steps_per_second=5)
    scene.status.framework = "lightning"
    lines = rows(shown(scene))
    assert lines[0] == "default/job Running"
    assert "Framework lightning, restarted at each change" in lines
    assert "Progress █████░░░░░░░░░░░░░░░ 25%, step 250 of 1,000, 2m30s left" in lines
    assert "0 job-abcdef-worker-1 node1 Joined" in lines
    assert "2 1m20s ago 1m20s 2 NodeEvicted 10s -" in lines
    assert any(line.startswith("Goodput 89.") for line in lines)
    assert any(line.startswith("Why Unschedulable: Training on 2 of 3") for line in lines)


def test_a_stuck_job_says_why_and_what_to_do_and_so_does_one_that_no_operator_has_seen():
    scene = ManagedScene()
    scene.job.metadata.creation_timestamp = scene.now - timedelta(minutes=1)
    assert "has not answered" in shown(scene)
    scene.wait(1).change(0, problem=Problem("ImagePullFailed", "no such image"))
    text = " ".join(shown(scene.wait()).split())
    assert "Why ImagePullFailed: Pod job-abcdef-worker-0: no such image What to do Push the image" in text


def test_text_from_a_job_is_neither_markup_nor_an_escape():
    scene = ManagedScene().train(0, 1, 2)
    scene.status.last_failure = Failure(message=HOSTILE, pod_name=HOSTILE)
    scene.status.workers[0].node_name = scene.status.history[0].cause = HOSTILE
    text = shown(scene)
    assert plain(HOSTILE) == r"[bold]:smile:[/oops] \x1b]0;title\x07\x1b[2J\x9b1m\u202ered"
    assert plain(HOSTILE) in text
    assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(-1, "0.0s"), (0.24, "0.2s"), (59.6, "1m00s"), (3660, "1h01m"), (200_000, "2d7h")],
)
def test_durations(seconds, text):
    assert report.duration(seconds) == text


def fail_once(scene, exit_code=1, traceback="ValueError", cause=""):
    scene.report(0, "failed", exit_code, traceback, cause)
    return scene.wait(1)


def with_problem(reason, needs_a_person=True):
    return lambda scene: scene.change(0, problem=Problem(reason, "as Kubernetes says", needs_a_person))


def refused_by_the_agent(reason):
    return lambda scene: scene.exit(0, 78, f"elasticjob: {reason}: as the agent says")


def without_room_for_the_minimum(scene):
    scene.start(0)
    scene.change(1, problem=Problem("Unschedulable", "no room", needs_a_person=False))
    scene.wait(2)


def losing_a_member(scene):
    scene.train(0, 1, 2).busy.add(1)
    scene.delete(1)


def with_library(scene):
    scene.library = True
    return scene.train(0, 1, 2)


def suspended_without_a_checkpoint(scene):
    with_library(scene).edit(suspend=True)
    scene.wait().vanish(0, 1, 2)
    scene.wait(11)


def with_a_slow_rank(scene):
    scene.train(0, 1, 2)
    for rank, busy in enumerate((50_000, 250_000)):
        scene.tell(rank, paces=(Pace(rank, busy, 0, 0, 0, 0),))
    scene.take_steps(5)


FAIL_JOB = {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [42]}}
NO_ROOM = Problem("Unschedulable", "no room", needs_a_person=False)
# By reason: the job's spec, and what happens to it once its pods exist.
STORIES = {
    "Provisioning": ({}, lambda scene: scene.vanish(scene.etcd)),
    "NodesJoining": ({}, lambda scene: scene.train(0, 1)),
    "FormingRound": ({}, losing_a_member),
    "Restarting": ({}, lambda scene: scene.train(0, 1, 2).report(0, "failed", 1)),
    "BelowMinNodes": ({}, lambda scene: None),
    "Unschedulable": ({}, lambda scene: scene.train(0, 1).change(2, problem=NO_ROOM)),
    "SchedulingGated": ({}, with_problem("SchedulingGated", needs_a_person=False)),
    "RunsAsRoot": ({}, with_problem("RunsAsRoot", needs_a_person=False)),
    "Queued": ({"quota": 1}, lambda scene: None),
    "WaitingForQuota": ({"quota": 2}, lambda scene: scene.start_pods()),
    "QueueUnavailable": (
        {"quota": 1},
        lambda scene: setattr(scene, "unavailable", Problem("QueueUnavailable", "none")),
    ),
    "PodGroupUnavailable": (
        {"scheduling": {"podGroup": "Volcano"}},
        lambda scene: setattr(scene, "pod_groups", Problem("PodGroupUnavailable", "none")),
    ),
    "GangTimeout": ({"scheduling": {"gangTimeoutSeconds": 1}}, without_room_for_the_minimum),
    "BackingOff": ({}, lambda scene: fail_once(fail_once(scene.train(0, 1, 2)).wait(1))),
    "Suspended": ({}, lambda scene: scene.edit(suspend=True)),
    **{name: ({}, with_problem(name)) for name in ("ImagePullFailed", "CreateContainerConfigError", "FailedMount")},
    "CreateRefused": ({}, lambda scene: setattr(scene, "refusal", Problem("CreateRefused", "exceeded quota"))),
    **{
        name: ({}, lambda scene, name=name: setattr(scene.train(0, 1, 2), "outage", Outage(name, "as etcd says")))
        for name in (Reason.UNREACHABLE, Reason.STATE_UNREADABLE)
    },
    "EtcdFailed": ({}, lambda scene: setattr(scene.status.rendezvous, "reached", False) or scene.exit(scene.etcd, 1)),
    "NodeSetAside": ({}, lambda scene: with_library(scene).silent.add(0) or scene.wait(2)),
    "CheckpointFolderUnusable": ({}, lambda scene: with_library(scene).update(0, storage_problem="It is full.")),
    "Hung": ({}, lambda scene: scene.train(0, 1, 2).take_steps(20).wait(31)),
    "Slow": ({}, with_a_slow_rank),
    "StepsNotSaved": ({}, suspended_without_a_checkpoint),
    "NotUploaded": (
        {"checkpointUrl": "s3://runs/a"},
        lambda scene: setattr(scene.train(0, 1, 2).status, "saved", Saved(round=1)),
    ),
    "SettingsChanged": ({}, lambda scene: fail_once(scene.train(0, 1, 2), cause=causes.SETTINGS_CHANGED)),
    "PartsDifferByRank": ({}, lambda scene: with_library(scene).update(0, differing_parts=("state.best",))),
    "GracePeriodRaised": ({}, lambda scene: scene.edit(checkpoint_grace_seconds=300)),
    "OtherProtocol": ({}, lambda scene: scene.train(0, 1, 2).update(0, protocol=1)),
    "BackoffLimitExceeded": ({"failurePolicy": {"backoffLimit": 0}}, lambda scene: fail_once(scene.train(0, 1, 2))),
    "FailurePolicyRule": ({"failurePolicy": {"rules": [FAIL_JOB]}}, lambda scene: fail_once(scene.train(0, 1, 2), 42)),
    "UnsupportedScript": (
        {"resizePolicy": "InPlace"},
        lambda scene: fail_once(scene.train(0, 1, 2), cause="unsupported"),
    ),
    "Held": ({}, lambda scene: fail_once(scene.train(0, 1, 2), cause="unsupported")),
    "LoadsAtFullSize": ({}, lambda scene: fail_once(scene.train(0, 1, 2), cause="needs_full_size")),
    "StateLost": ({}, lambda scene: fail_once(scene.train(0, 1, 2), cause=causes.STATE_LOST)),
    **{
        name: ({}, lambda scene, name=name: fail_once(scene.train(0, 1, 2), cause=causes.NAMED[name]))
        for name in ("DidNotResume", "NoProcessGroup", "NotFinite", "StateDiffers")
    },
    "RanksDrifted": ({}, lambda scene: fail_once(scene.train(0, 1, 2), cause=causes.DRIFTED)),
    "DeadlineExceeded": ({"activeDeadlineSeconds": 1}, lambda scene: None),
    "NeverJoined": ({"failurePolicy": {"joinTimeoutSeconds": 1}}, lambda scene: scene.start(0) or scene.wait(1)),
    "CommandTooLong": ({"container": {"command": ["torchrun", "x" * 200_000]}}, lambda scene: None),
    "ConflictingFlags": (
        {"launcher": "Torchrun", "container": {"command": ["torchrun", "--standalone"]}},
        lambda scene: None,
    ),
    **{
        name: ({}, refused_by_the_agent(name))
        for name in ("UnsupportedLauncher", "TorchMissing", "UnsupportedTorch", "UnsupportedPython")
    },
}


@pytest.mark.parametrize("reason", [reason for group in advice.ADVICE for reason in group])
def test_each_reason_that_has_advice_comes_about_and_is_shown_with_it(reason):
    """`Scene` checks the converse, that no rule gives a reason without advice."""
    spec, story = STORIES[reason]
    if "quota" in spec:
        scene = QueueScene(**spec)
    else:
        scene = TorchrunScene() if spec.get("launcher") else ManagedScene()
        scene.job = make_job(**spec)
    story(scene.wait(1))
    text = " ".join(shown(scene.wait()).split())
    assert any(f"{label} {reason}: " in text for label in ("Why", "Warning", "Suspect"))
    assert f"What to do {advice.for_reason(reason)}" in text


def test_a_ranks_log_moves_to_its_next_pod_when_the_next_round_starts():
    scene, ranks = ManagedScene().train(0, 1, 2), RankHistory(0)
    ranks.update(scene.status)
    scene.vanish(0)
    for _ in range(40):
        ranks.update(scene.wait().status)
    change, tick = scene.status.history[-1].start_time, timedelta(seconds=0.1)
    heard = [
        [ranks.includes(LogLine(time, scene.name(n), "")) for n in (0, 1)] for time in (change - tick, change + tick)
    ]
    assert heard == [[True, False], [False, True]]


@pytest.mark.parametrize(
    ("in_place", "how"), [(True, "resized in place"), (False, "restarted as the same run, for its FSDP")]
)
def test_under_the_policy_in_place_it_says_what_the_script_really_does(in_place, how):
    scene = ManagedScene(resizePolicy="InPlace").train(0, 1, 2)
    scene.write(records.PROGRESS, records.Progress(1, 5, in_place, framework="transformers"))
    assert f"Framework transformers, {how}" in rows(shown(scene.wait(1)))


@pytest.mark.parametrize(
    ("cause", "line"),
    [
        (None, "Auto, the script sees each round's size"),
        ("framework_found", "SameRun, the run of 3 nodes at any size (Resizable=True)"),
        ("unsupported", "Held, trains only on 3 nodes (Resizable=False)"),
    ],
)
def test_it_says_how_the_job_is_resized(cause, line):
    scene = ManagedScene().train(0, 1, 2)
    assert f"Resizing {line}" in rows(shown(fail_once(scene, cause=cause) if cause else scene))


def test_it_shows_each_rounds_global_batch_if_any_is_known():
    scene = ManagedScene().train(0, 1, 2)
    assert "BATCH" not in shown(scene)
    for worker in range(3):
        scene.tell(worker, batch=32)
    header, row = rows(shown(scene.wait(1)))[-2:]
    assert (header.split()[-1], row.split()[-1]) == ("BATCH", "96")


def test_no_advice_is_to_restart_a_frameworks_script_at_another_size():
    assert not [text for text in advice.ADVICE.values() if "resizePolicy: Restart" in text]
