"""The in-script library on real nodes."""

import signal

from tests.e2e.cluster import disruptive
from tests.support import resizable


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
        assert (measured_round()["cause"], measured_round()["stepsLost"]) == ("NodeEvicted", 0)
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
