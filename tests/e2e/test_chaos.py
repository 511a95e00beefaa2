"""Several library jobs under random faults. `make chaos` runs it for longer."""

import os

import pytest

from tests.e2e.chaos import KINDS_OF_FAULT, Chaos
from tests.e2e.cluster import disruptive
from tests.support import resizable
from tests.support.sharded import script as sharded
from tests.support.sharded.s3 import BUCKET

FAULTS = int(os.environ.get("CHAOS_FAULTS", KINDS_OF_FAULT))
SEED = int(os.environ.get("CHAOS_SEED", 1))
AT_ONCE = 4
SIZES = [(1, 2), (2, 3)]
HAS_SHARDED_JOB = "CHAOS_SHARDED" in os.environ


@disruptive
@pytest.mark.timeout(400 + 30 * FAULTS)
def test_every_job_ends_with_the_weights_of_an_undisturbed_run_and_leaves_nothing_behind(cluster):
    cluster.undo.callback(cluster.until_operator_replaces, [])
    command = ["torchrun", "{script}", "--interval=10", "--pause=0.3"]
    common = {"script": resizable.__file__, "pod": {"affinity": {}}, "replicas": 2, "checkpointGraceSeconds": 20}
    jobs = [
        cluster.run(f"job{n}", command + ["--scaler"] * (n == 0), minNodes=a, maxNodes=b, small_disk=True, **common)
        for n, (a, b) in enumerate(SIZES)
    ]

    scripts, s3 = dict.fromkeys(jobs, resizable), None
    if HAS_SHARDED_JOB:
        s3, with_bucket = cluster.bucket()
        options = common | with_bucket | {"script": sharded.__file__, "replicas": 3}
        jobs.append(cluster.run("sharded", [*command, f"--url=s3://{BUCKET}/chaos"], minNodes=1, maxNodes=3, **options))
        scripts[jobs[-1]] = sharded

    def until_all_step():
        for job in jobs:
            before = job.total_steps()
            job.until(
                lambda job=job, before=before: job.total_steps() > before or "lastFailure" in job.status, "a step", 240
            )
            assert "lastFailure" not in job.status, job.explain()

    chaos = Chaos(cluster, jobs, SEED, s3)
    for done in range(0, FAULTS, AT_ONCE):
        until_all_step()  # which is not to have recovered: replacements may still be starting
        chaos.strike(min(AT_ONCE, FAULTS - done))

    for job in jobs:
        job.order("finish")
    for job in jobs:
        job.until_condition("Succeeded", timeout=240)
        status = job.status
        print(
            f"{job.name}: {status['round']} rounds, {status['evictions']} evictions, {status['progress']['step']} steps"
        )
        assert (status["failures"], status.get("lastFailure")) == (0, None)
        scripts[job].assert_undisturbed(job.folder / "result-0.pt")
        job.until(lambda job=job: set(job.children("pods")) <= set(job.members()), "only the last round's pods to stay")
        job.until(lambda job=job: not any(map(job.children, ("services", "endpointslices", "secrets"))), "etcd to go")
        every_pod = [f"{job.name}-{job.uid[:6]}-worker-{number}" for number in range(status["podsNamed"])]
        job.until(lambda pods=every_pod: not any(map(cluster.processes, pods)), "every process to end")
        job.delete()
        job.until(lambda job=job: not job.children("pods") | job.children("networkpolicies"), "the rest to go")
