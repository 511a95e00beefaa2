"""What happens to jobs while the operator is down is dealt with when it returns.

One outage serves all cases. Each is a generator that yields when its jobs are created, when it is ready for the outage,
and when it is ready for the operator's return.
"""

import signal

from elasticjob.controller.kube.client import path
from tests.e2e.cluster import LAUNCHERS, disruptive
from tests.e2e.probe_job import HEARTBEAT_TIMEOUT


def failures_on_different_nodes_make_one_count(cluster, launcher):
    job = cluster.run(namespace=cluster.new_namespace(), launcher=launcher, minNodes=2, maxNodes=2, gloo=True)
    yield
    first, second = job.until_training(2)
    job.order(f"raise-{second}")
    job.until_training(2, after_round=1)
    assert (job.status["failures"], job.status["lastFailure"]["podName"]) == (1, second)
    yield
    job.order(f"raise-{first}")
    job.until(lambda: not (job.folder / f"raise-{first}").exists(), "the second failure")
    yield
    job.until_training(2, after_round=2)
    assert (job.status["failures"], job.status["lastFailure"]["podName"]) == (2, first)


def a_frozen_node_is_evicted(cluster, launcher):
    job = cluster.run(namespace=cluster.new_namespace(), launcher=launcher, minNodes=1, maxNodes=2)
    yield
    survivor, victim = job.until_training(2)
    yield
    cluster.signal(victim, signal.SIGSTOP)
    job.holds(lambda: job.status["evictions"] == 0, "no eviction without an operator", HEARTBEAT_TIMEOUT)
    yield
    job.until(lambda: job.status["evictions"] == 1, "the eviction")
    members = job.until_training(2)
    assert survivor in members
    assert victim not in members
    assert job.counters() == {"failures": 0, "evictions": 1}


def nothing_is_left_or_inherited_when_jobs_go(cluster):
    namespace, quick = cluster.new_namespace(), {"terminationGracePeriodSeconds": 1}
    doomed = cluster.run(namespace=namespace, minNodes=1, maxNodes=1, command=["sleep", "600"], pod=quick)
    old = cluster.run(minNodes=1, maxNodes=1)
    yield
    (pod,) = old.until_training(1)
    old.order(f"raise-{pod}")
    old.until(lambda: old.status["failures"] == 1, "a failure")
    assert doomed.children("pods", "worker")
    yield
    old.delete()
    cluster.api.send("DELETE", f"/api/v1/namespaces/{namespace}")
    old.until(lambda: not any(map(old.children, ("pods", "services", "secrets"))), "the job's children to go")
    old.until(lambda: cluster.api.get(f"/api/v1/namespaces/{namespace}") is None, "the namespace to go")
    assert cluster.api.get(path("elasticjobs", old.namespace, old.name)) is None
    new = cluster.run(minNodes=1, maxNodes=1)
    yield
    assert new.until_training(1) != [pod]
    assert (new.status["round"], new.status["failures"]) == (1, 0)


@disruptive
def test_failures_freezes_and_deletions_during_an_outage(cluster):
    cases = [nothing_is_left_or_inherited_when_jobs_go(cluster)]
    for case in (a_frozen_node_is_evicted, failures_on_different_nodes_make_one_count):
        cases += [case(cluster, launcher) for launcher in LAUNCHERS]

    def advance():
        return {next(case, "over") for case in cases}

    assert [advance(), advance()] == [{None}] * 2
    with cluster.operator_down():
        assert advance() == {None}
    assert advance() == {"over"}
