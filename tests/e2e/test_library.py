"""The in-script library on real nodes."""

import signal

from tests.e2e.cluster import disruptive
from tests.support import resizable
from tests.support.sharded import script as sharded
from tests.support.sharded.s3 import BUCKET


@disruptive
def test_a_cut_node_a_suspension_and_the_loss_of_every_node_leave_the_weights_of_an_undisturbed_run(cluster):
    command = ["torchrun", "{script}", "--interval=3600"]
    job = cluster.run(script=resizable.__file__, command=command, warm=True, checkpointGraceSeconds=20)
    first, *survivors = job.until_training(3)

    def measured_round():
        return job.until(lambda: "stepsLost" in (latest := job.status["history"][-1]) and latest, "the round's figures")

    with cluster.cut(job.node_of(first)):
        assert job.until_training(2, after_round=1) == survivors
        assert job.until(lambda: measured_round().get("stallSeconds"), "the stall") > 0
        assert (measured_round()["cause"], measured_round()["stepsLost"]) == ("NodeSetAside", 0)
        job.until(lambda: job.status["evictions"] == 1, "the eviction")
    job.until_training(3, after_round=2)
    assert measured_round()["stepsLost"] == 0
    assert [len({step.pid for step in job.steps(pod)}) for pod in survivors] == [1, 1]
    assert job.status["progress"]["total"] == 4 * 10**6

    job.edit(suspend=True, replicas=2)
    job.until(lambda: not job.children("pods"), "the pods to go")
    assert max(int(path.stem[5:]) for path in job.folder.glob("saved/*.pt")) >= len(job.steps(survivors[0]))
    job.edit(suspend=False)
    members = job.until_training(2, after_round=3)
    assert measured_round()["stepsLost"] == 0

    for pod in members:
        cluster.signal(pod, signal.SIGSTOP)
    for pod in members:
        cluster.delete_pod(job, pod, grace=1)
    job.until_training(2, after_round=4)
    job.finish()
    assert job.counters()["failures"] == 0
    resizable.assert_undisturbed(job.folder / "result-0.pt")


def test_survivors_wait_for_neither_a_frozen_peer_nor_a_broken_link_nor_a_webhook_nor_a_back_off(cluster):
    """The heartbeat timeout and the webhook's are so long that waiting for either would show."""
    command = ["torchrun", "{script}", "--pause=0.1", "--scaler"]
    job = cluster.run(script=resizable.__file__, command=command, minNodes=1, heartbeatTimeoutSeconds=30)
    first, second, third = job.until_training(3)

    def ended_by(verdict):
        return [entry for entry in job.status["history"] if entry.get("verdict") == verdict][-1]

    with cluster.frozen(first):
        assert job.until_training(2, after_round=1) == [second, third]
        assert job.condition("Degraded")["reason"] == "NodeSetAside"
    assert job.until_training(3) == [second, third, first]

    with cluster.link_broken(job, second, third):
        assert job.until_training(2) == [second, first]
        assert all(f"{pod} on {job.node_of(pod)}" in ended_by("LinkBroken")["detail"] for pod in (second, third))
    job.until_training(3)
    assert job.counters() == {"failures": 0, "evictions": 0}

    with cluster.slow_webhook(job, 30):
        cluster.delete_pod(job, third, grace=4)  # too short to wait for its replacement
        assert job.until_training(2) == [second, first]
        cluster.signal(first, signal.SIGKILL)
        assert job.until_training(1) == [second]
        assert set(job.children("pods", "worker")) <= {first, second, third}, "no replacement has got through yet"
        job.until(lambda: job.status["failures"] == 1, "the killed container to be counted")
        job.finish()
    assert len({step.pid for step in job.steps(second)}) == 1
    resizable.assert_undisturbed(job.folder / "result-0.pt")


@disruptive
def test_a_swap_outlasts_the_operator_and_etcd_and_a_spare_keeps_the_size_through_a_loss(cluster):
    command = ["torchrun", "{script}", "--pause=0.1"]
    job = cluster.run(
        script=resizable.__file__,
        command=command,
        maxNodes=2,
        spares=1,
        checkpointGraceSeconds=600,
        heartbeatTimeoutSeconds=20,
    )
    first, second = job.until_training(2)

    def until_spare():
        def joined():
            workers = job.status["workers"]
            return [w["state"] for w in workers] == ["Joined"] * 3 and next(
                w["name"] for w in workers if "rank" not in w
            )

        return job.until(joined, "a spare")

    def begin_swap(leaver):
        """The spare's worker is frozen as it connects, so that the preparation stays open."""
        job.order(fault := f"fault-{(spare := until_spare())}", "connecting SIGSTOP")
        cluster.evict_pod(job, leaver)
        job.until(lambda: not (job.folder / fault).exists(), "the spare to prepare")
        return spare

    third = begin_swap(first)
    with cluster.operator_down():
        assert job.until_training(2) == [first, second]
        cluster.signal(third, signal.SIGCONT)
    assert job.until_training(2, after_round=1) == [second, third]
    assert job.status["history"][-1]["preparation"]

    fourth = begin_swap(third)
    cluster.delete_pod(job, job.status["rendezvous"]["podName"], grace=0)
    cluster.signal(fourth, signal.SIGCONT)
    assert job.until_training(2, after_round=2) == [second, fourth]
    assert job.counters() == {"failures": 0, "evictions": 0}

    fifth = until_spare()
    cluster.signal(fourth, signal.SIGKILL)
    assert job.until_training(2, after_round=3) == [second, fifth]
    job.finish()
    assert [entry["nodes"] for entry in job.status["history"]] == [2] * 4
    assert len({step.pid for step in job.steps(second)}) == 1
    resizable.assert_undisturbed(job.folder / "result-0.pt")


def test_a_sharded_job_that_reads_a_stream_goes_through_changes_from_memory_and_is_suspended_to_a_bucket(cluster):
    s3, with_bucket = cluster.bucket()
    command = ["torchrun", "{script}", "--pause=0.1", "--interval=3600", f"--url=s3://{BUCKET}/run"]
    job = cluster.run(script=sharded.__file__, command=command, minNodes=1, heartbeatTimeoutSeconds=30, **with_bucket)
    first, second, third = job.until_training(3)

    def steps_lost():
        return job.until(lambda: "stepsLost" in (latest := job.status["history"][-1]) and latest, "the round")[
            "stepsLost"
        ]

    job.until(lambda: job.status.get("progress", {}).get("step", 0) > 12, "copies of a later step")
    with cluster.frozen(first):
        assert job.until_training(2, after_round=1) == [second, third]
        repeated = len(steps := job.steps(second)) - steps[-1].number
        assert repeated <= steps_lost() <= min(repeated + 1, 10), "another rank may have been one step ahead"
    assert job.until_training(3) == [second, third, first]
    job.edit(replicas=1)
    assert (job.until_training(1), steps_lost()) == ([second], 0)
    job.until(lambda: set(job.children("pods", "worker")) == {second}, "the leavers to go")
    assert job.status["resizedBy"] == "InPlace"
    assert "Resuming from" not in job.log(second), "a slow change may write a checkpoint, but none reads one"

    job.edit(suspend=True, replicas=2)
    job.until(lambda: not job.children("pods"), "the pods to go")
    job.edit(suspend=False)
    job.until_training(2, after_round=4)
    assert (steps_lost(), job.condition("CheckpointsFailing")) == (0, {})
    assert s3.checkpoints("run")[-1].endswith(".sharded")
    assert "Resuming from s3://" in job.log(job.members()[0])
    job.finish()
    assert job.counters() == {"failures": 0, "evictions": 0}
    sharded.assert_undisturbed(job.folder / "result-0.pt")
