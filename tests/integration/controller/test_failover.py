"""Replicas of the operator, and an API server that misbehaves."""

import itertools
import json
import os
import signal
from collections import defaultdict
from contextlib import ExitStack

import pytest

from elasticjob.controller.kube.client import path
from tests.support import operators
from tests.support.api import ROOT, Job, manifest
from tests.support.proxy import proxy_to
from tests.support.waiting import holds

OUTAGE_SECONDS = int(os.environ.get("OUTAGE_SECONDS", 1))  # after the leader's term has ended


@pytest.fixture
def undo():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def proxy(api, tmp_path, undo):
    return undo.enter_context(proxy_to(api, tmp_path))


@pytest.fixture
def start(namespace, tmp_path, undo):
    def start(kubeconfig, *flags, lease=True, **settings):
        flags += (f"--namespace={namespace}", *([f"--lease={namespace}/elasticjob"] if lease else []))
        return undo.enter_context(operators.running(kubeconfig, tmp_path, *flags, **settings))

    return start


def test_a_paused_leader_wakes_up_to_write_nothing_and_a_clean_stop_hands_the_lease_back(api, namespace, proxy, start):
    first = start(proxy.kubeconfig, timeouts={"lease": 9})
    first.until(lambda: first.leads, "a leader")
    assert api.get(path("leases", namespace, "elasticjob"))["spec"]["leaseDurationSeconds"] == 9
    second = start(api.kubeconfig)
    second.until(lambda: second.metric("elasticjob_leader") == 0, "a standby")

    # It is paused with all its places taken, and with more pods in the queue behind them.
    pods = itertools.count()
    proxy.fault = lambda r: "hold" if r.method == "POST" and r.path.endswith("/pods") and next(pods) > 1 else None
    job = Job(api, namespace, manifest(maxNodes=30))
    first.until(lambda: proxy.held == 8, "requests to pile up")
    # A write that is on its way at the pause would reach the proxy afterwards.
    job.until(lambda: job.status["workers"][0]["state"] != "Requested", "the status to show the first pod")
    first.process.send_signal(signal.SIGSTOP)
    proxy.fault, writes = lambda request: None, list(proxy.writes)

    job.until_it_has_pods(30)
    job.edit(replicas=2)
    survivors = job.until_it_has_pods(2)
    first.process.send_signal(signal.SIGCONT)
    first.until(lambda: "No longer leading" in first.log.read_text(), "it to notice")
    assert (first.leads, second.leads) == (False, True)
    assert first.metric("elasticjob_job_nodes", namespace=namespace, elasticjob="job") is None
    assert (proxy.writes, job.until_it_has_pods(2)) == (writes, survivors)

    first.process.send_signal(signal.SIGSTOP)
    second.process.terminate()
    assert second.process.wait(30) == 0
    assert not api.get(path("leases", namespace, "elasticjob"))["spec"].get("holderIdentity")
    first.process.send_signal(signal.SIGCONT)
    job.edit(replicas=3)
    assert job.until_it_has_pods(3) > survivors


def test_an_operator_that_is_killed_after_each_write_makes_no_pod_twice(api, namespace, proxy, start):
    job = Job(api, namespace, manifest(minNodes=1, maxNodes=2))
    while len(job.children("pods", "worker")) < 2:
        operator = start(proxy.kubeconfig, lease=False)
        proxy.after_write = operator.process.kill  # before it hears the answer
        operator.until(operator.process.poll, "its death")
    start(api.kubeconfig, lease=False)
    job.until_it_has_pods(2)
    assert (job.status["podsNamed"], job.status["rendezvousCount"], len(job.children("pods"))) == (2, 1, 3)


@pytest.mark.parametrize("fault", ["hold", 500])
def test_passes_go_on_while_creations_deletions_and_events_hang_or_fail(api, namespace, proxy, start, fault):
    job = Job(api, namespace, manifest(maxNodes=40, replicas=20))
    operator = start(proxy.kubeconfig, lease=False)
    job.until_it_has_pods(20)
    proxy.fault = lambda request: fault if request.method in ("POST", "DELETE") else None
    for generation, replicas in enumerate((2, 40, 3, 30), start=2):
        job.edit(replicas=replicas)
        job.until(lambda wanted=generation: job.status["observedGeneration"] == wanted, "an answer")
    assert len(job.children("pods", "worker")) == 20
    assert fault != "hold" or operator.metric("elasticjob_reconcile_errors_total") == 0, "no request was waited out"
    proxy.fault = lambda request: None
    job.until_it_has_pods(30)


@pytest.mark.timeout(420 + OUTAGE_SECONDS)
def test_with_only_the_charts_roles_it_catches_up_after_every_fault_of_the_api_server(api, namespace, proxy, start):
    values = [f"watchNamespaces={{{namespace}}}"]
    values += [f"{part}.install=false" for part in ("crd", "surplusPriorityClass", "userRoles")]
    api.helm("install", "elasticjob", ROOT / "charts/elasticjob", "-n", namespace, *(f"--set={v}" for v in values))
    assert "Cluster" not in api.helm("get", "manifest", "elasticjob", "-n", namespace).stdout

    def new_token():
        return api.kubectl("create", "token", "elasticjob", "-n", namespace).stdout.strip()

    proxy.use_token(token := new_token())
    operator = start(proxy.kubeconfig, "--log-format=json", operatorPeer={"podSelector": {}})
    job, elsewhere = Job(api, namespace, manifest(maxNodes=20)), Job(api, api.create_namespace(), manifest())
    job.until_it_has_pods(20)
    (policy,) = job.children("networkpolicies")
    api.send("DELETE", path("networkpolicies", namespace, policy))
    job.until(lambda: job.children("networkpolicies"), "the deleted policy to be restored")
    sizes = itertools.count(19, -1)

    def catches_up(mend=lambda: None):
        """With an edit and a lost pod, both made during the fault."""
        victim, size = job.status["workers"][0]["name"], next(sizes)
        job.edit(replicas=size)
        api.send("DELETE", path("pods", namespace, victim))
        mend()
        assert victim not in job.until_it_has_pods(size)

    def count_an_error():
        operator.until(lambda: operator.metric("elasticjob_reconcile_errors_total") > 0, "an error to be counted")
        proxy.fault = lambda request: None

    proxy.fault = lambda request: 500 if request.path.endswith("/status") else None
    catches_up(count_an_error)

    # With one cycle for all, the Lease's renewals can fall into step with a job's retries, which then always fail.
    answers = defaultdict(lambda: itertools.cycle([429, None, None, 500, None, "drop", None]))
    proxy.fault = lambda request: next(answers["/leases" in request.path])
    proxy.drop_watches()
    catches_up()

    proxy.fault, proxy.losing_events = lambda request: None, True
    catches_up(lambda: setattr(proxy, "losing_events", False))

    def outlast_the_lease():
        operator.until(lambda: not operator.leads, "its term to end")
        holds(lambda: operator.get("/healthz").status == 200, "no restart, which would not help,", OUTAGE_SECONDS)
        proxy.fault = lambda request: None

    proxy.fault = lambda request: "drop"
    proxy.drop_watches()
    catches_up(outlast_the_lease)

    proxy.use_token(new_token())
    proxy.fault = lambda request: 401 if request.headers["Authorization"].endswith(token) else None
    proxy.drop_watches()
    catches_up()

    assert (operator.process.poll(), elsewhere.status) == (None, {"observedGeneration": -1})
    lines = [json.loads(line) for line in operator.log.read_text().splitlines()]
    assert {"time", "level", "logger", "message"} <= lines[0].keys()
    assert any((line.get("job"), line.get("reason")) == (f"{namespace}/job", "PodLost") for line in lines)
