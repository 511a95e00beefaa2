"""Several jobs under random faults. `make chaos` runs it for longer, and with a sharded job and the frameworks."""

import os

import pytest

from tests.e2e.chaos import KINDS_OF_FAULT, Chaos
from tests.e2e.cluster import WORKER_NODES, disruptive
from tests.e2e.probe_job import SPREAD
from tests.support import resizable
from tests.support.frameworks import on_cluster
from tests.support.frameworks.same_run import SCRIPTS, assert_same_weights, run_stock
from tests.support.sharded import script as sharded
from tests.support.sharded.s3 import BUCKET

FAULTS = int(os.environ.get("CHAOS_FAULTS", KINDS_OF_FAULT))
SEED = int(os.environ.get("CHAOS_SEED", 1))
AT_ONCE = 4
SIZES = [(1, 2), (2, 3)]
HAS_ALL_JOBS = "CHAOS_ALL_JOBS" in os.environ
COMMON = {"pod": {"affinity": {}}, "replicas": 2, "checkpointGraceSeconds": 20}


class LibraryJobs:
    """They train until they are told to finish."""

    SECONDS_TO_FINISH = 240

    def __init__(self, cluster):
        command = ["torchrun", "{script}", "--interval=10", "--pause=0.3"]
        options = COMMON | {"script": resizable.__file__, "small_disk": True}
        self.jobs = [
            cluster.run(f"job{n}", command + ["--scaler"] * (n == 0), minNodes=a, maxNodes=b, **options)
            for n, (a, b) in enumerate(SIZES)
        ]
        self._scripts, self.s3 = dict.fromkeys(self.jobs, resizable), None
        if HAS_ALL_JOBS:
            self.s3, with_bucket = cluster.bucket()
            options = COMMON | with_bucket | {"script": sharded.__file__, "replicas": 3, "minNodes": 1, "maxNodes": 3}
            self.jobs.append(cluster.run("sharded", [*command, f"--url=s3://{BUCKET}/chaos"], **options))
            self._scripts[self.jobs[-1]] = sharded

    def finish(self):
        for job in self.jobs:
            job.order("finish")

    def assert_undisturbed(self, job):
        self._scripts[job].assert_undisturbed(job.folder / "result-0.pt")


class JobWithABadMachine(LibraryJobs):
    """It begins with one node on each machine, since a fault can be traced only among several."""

    def __init__(self, cluster):
        command = ["torchrun", "{script}", "--interval=10", "--pause=0.3", f"--faulty={WORKER_NODES[1]}"]
        options = {"script": resizable.__file__, "small_disk": True, "checkpointGraceSeconds": 20}
        sizes = {"minNodes": 2, "maxNodes": 3, "replicas": 3}
        self.jobs, self.s3 = [cluster.run("job", command, pod={"affinity": SPREAD}, **sizes, **options)], None

    def assert_undisturbed(self, job):
        assert [fault["nodeName"] for fault in job.status["nodeFaults"]] == [WORKER_NODES[1]]
        resizable.assert_undisturbed(job.folder / "result-0.pt")


class FrameworkJobs:
    """Their length is fixed as they start, so they are slowed down to outlast the faults.

    More faults get more samples, not more epochs. Both scripts decay with each epoch, which would hide a wrong step.
    """

    FULL_SIZE, PACE = 3, 1.5
    STEPS = 60 + 6 * FAULTS  # roughly: either script takes one for every three samples
    SECONDS_TO_FINISH = 240 + STEPS
    s3 = None

    def __init__(self, cluster):
        # An epoch's last batch is short, but has the two samples that BatchNorm needs.
        self._variables = {"SAMPLES": str(3 * self.STEPS + 5)}
        sizes = {"minNodes": 1, "maxNodes": self.FULL_SIZE}
        options = COMMON | sizes | {"pace": self.PACE, "variables": self._variables}
        self._commands = {}
        # Lightning fails on a full disk, as it does under stock torchrun, so only Trainer saves to the small one.
        for name, saving in (("trainer", ['output_dir="/shared/saved"']), ("lightning", [])):
            command = [SCRIPTS / f"with_{name}.py", "dropout"]
            job = on_cluster.run(cluster, *command, *saving, name=name, small_disk=bool(saving), **options)
            self._commands[job] = command
        self.jobs = list(self._commands)

    def finish(self):
        for job in self.jobs:
            job.order("pace", "0")

    def assert_undisturbed(self, job):
        status = job.status
        assert (status["resizeMode"], status["resizedBy"]) == ("SameRun", "InPlace")
        assert status["progress"]["step"] == status["progress"]["total"]
        run_stock(stock := job.folder / "stock", self._commands[job], self.FULL_SIZE, **self._variables)
        assert_same_weights(job.folder, stock)


def until_without_failure(job, condition, what, timeout):
    job.until(lambda: condition() or "lastFailure" in job.status, what, timeout)
    assert "lastFailure" not in job.status, job.explain()


# One run for each, because all the jobs at once are too much for two cores.
RUNS = [pytest.param(LibraryJobs, id="library", marks=pytest.mark.timeout(400 + 30 * FAULTS))]
if HAS_ALL_JOBS:
    RUNS.append(pytest.param(JobWithABadMachine, id="machine", marks=pytest.mark.timeout(400 + 30 * FAULTS)))
    RUNS.append(pytest.param(FrameworkJobs, id="frameworks", marks=pytest.mark.timeout(900 + 30 * FAULTS)))


@disruptive
@pytest.mark.parametrize("start", RUNS)
def test_every_job_ends_with_the_weights_of_an_undisturbed_run_and_leaves_nothing_behind(cluster, start):
    cluster.undo.callback(cluster.until_operator_replaces, [])
    run = start(cluster)

    def until_all_step():
        for job in run.jobs:
            before = job.total_steps()
            until_without_failure(job, lambda job=job, before=before: job.total_steps() > before, "a step", 240)

    chaos = Chaos(cluster, run.jobs, SEED, run.s3)
    for done in range(0, FAULTS, AT_ONCE):
        until_all_step()  # which is not to have recovered: replacements may still be starting
        chaos.strike(min(AT_ONCE, FAULTS - done))

    run.finish()
    for job in run.jobs:
        until_without_failure(
            job, lambda job=job: job.condition("Succeeded").get("status") == "True", "success", run.SECONDS_TO_FINISH
        )
        status = job.status
        print(
            f"{job.name}: {status['round']} rounds, {status['evictions']} evictions, {status['progress']['step']} steps"
        )
        assert (status["failures"], status.get("lastFailure")) == (0, None)
        run.assert_undisturbed(job)
        job.until(lambda job=job: set(job.children("pods")) <= set(job.members()), "only the last round's pods to stay")
        job.until(lambda job=job: not any(map(job.children, ("services", "endpointslices", "secrets"))), "etcd to go")
        every_pod = [f"{job.name}-{job.uid[:6]}-worker-{number}" for number in range(status["podsNamed"])]
        job.until(lambda pods=every_pod: not any(map(cluster.processes, pods)), "every process to end")
        job.delete()
        job.until(lambda job=job: not job.children("pods") | job.children("networkpolicies"), "the rest to go")
