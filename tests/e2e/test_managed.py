"""What only the Managed launcher promises."""

import json

from tests.e2e.cluster import SCRIPTS, WORKER_NODES


def test_a_drain_lets_all_ranks_finish_a_slow_sharded_checkpoint_behind_bash(cluster):
    script, command = SCRIPTS / "sharded.py", ["bash", "-c", "torchrun {script}; echo done"]
    job = cluster.run(script=script, command=command, warm=True)

    def notes(name, world):
        files = [job.folder / f"{name}-{rank}-of-{world}" for rank in range(world)]
        job.until(lambda: all(file.exists() for file in files), f"{name} on {world} ranks")
        return [json.loads(file.read_text()) for file in files]

    initial = notes("loaded", 3)[0]
    job.until(lambda: job.status.get("progress"), "some steps")
    drained = job.members()[0]
    cluster.lend(job.node_of(drained), room=False)
    cluster.evict_pod(job, drained)

    saved = notes("saving", 3)
    job.until(lambda: len(job.children("pods", "worker")) == 4, "the replacement, while the checkpoint is written")
    job.holds(lambda: job.status["round"] == 1 and cluster.processes(drained), "the checkpoint to go on", 31)
    job.order("go-on")
    resumed = notes("loaded", 2)

    assert [note["rows"] for note in (*saved, *resumed)] == [4, 4, 4, 6, 6]
    assert (resumed[0]["step"], resumed[0]["weight"]) == (saved[0]["step"], saved[0]["weight"])
    assert resumed[0]["weight"] != initial["weight"]
    assert job.status["progress"]["step"] >= saved[0]["step"]
    assert (job.status["state"], job.counters()) == ("Running", {"failures": 0, "evictions": 0})


def test_a_job_moves_off_a_machine_that_fails_twice(cluster):
    cluster.lend(WORKER_NODES[0], room=False)
    job = cluster.run(minNodes=2, maxNodes=2, warm=True)
    good, bad = job.until_training(2)
    bad_node = job.node_of(bad)
    cluster.lend(*WORKER_NODES)

    job.order(f"raise-{bad}")
    job.until_training(2, after_round=1)
    failure = job.status["lastFailure"]
    assert [failure[name] for name in ("podName", "nodeName", "rank", "exitCode")] == [bad, bad_node, 1, 1]
    assert failure["message"].endswith(f"ValueError: bad batch in {bad}")

    job.order(f"raise-{bad}")
    survivor, replacement = job.until_training(2, after_round=2)
    assert (survivor, job.node_of(replacement), job.status["faultyNodes"]) == (good, WORKER_NODES[0], [bad_node])
    (marker,) = job.children("pods", "marker").values()
    assert (marker["spec"]["nodeName"], marker["status"]["phase"]) == (bad_node, "Running")
