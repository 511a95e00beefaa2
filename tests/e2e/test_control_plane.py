"""etcd and the operator fail too."""

import base64
import json
import pickle
import signal
import subprocess
import sys

from elasticjob.controller.kube.client import path
from tests.e2e.cluster import both_launchers, disruptive, hack, torchrun_only
from tests.e2e.probe_job import HEARTBEAT_TIMEOUT
from tests.support.api import ROOT
from tests.support.waiting import until

NOTHING_COUNTED = {"failures": 0, "evictions": 0}
PAIR = {"minNodes": 2, "maxNodes": 2}


def etcd_pod(job):
    return job.status["rendezvous"]["podName"]


def assert_never_restarted(job):
    assert len({step.group for pod in job.pods_that_started() for step in job.steps(pod)}) == 1
    assert job.status["round"] == 1


def assert_groups_never_overlapped(job):
    spans = {}
    for step in (step for pod in job.pods_that_started() for step in job.steps(pod)):
        first, last = spans.get(step.group, (step.time, step.time))
        spans[step.group] = min(first, step.time), max(last, step.time)
    moments = [moment for span in sorted(spans.values()) for moment in span]
    assert len(spans) > 1
    assert moments == sorted(moments)


@both_launchers
def test_nobody_is_evicted_while_etcd_is_unreachable(cluster):
    job = cluster.run(**PAIR)
    members = job.until_training(2)
    with cluster.frozen(etcd_pod(job)):
        job.until_condition("RendezvousReady", "False", reason="Unreachable")
        job.holds(lambda: job.counters() == NOTHING_COUNTED, "nothing to be counted", HEARTBEAT_TIMEOUT + 1)
    job.until_condition("RendezvousReady")
    job.holds(lambda: job.counters() == NOTHING_COUNTED, "nothing to be counted", HEARTBEAT_TIMEOUT + 1)
    assert job.until_training(2) == members
    if cluster.managed:
        assert_never_restarted(job)


@disruptive
def test_etcd_is_replaced_when_its_pod_and_secret_or_its_node_are_lost(cluster):
    jobs = managed, torchrun = cluster.run_with_each_launcher(**PAIR)

    def until_replaced(old_pods):
        for job, old in old_pods.items():
            job.until(lambda job=job, old=old: etcd_pod(job) != old and job.status["rendezvous"]["reached"], "an etcd")
            job.until_training(2)

    first = {job: job.until_training(2) and etcd_pod(job) for job in jobs}
    for job, pod in first.items():
        cluster.api.send("DELETE", path("secrets", job.namespace, *job.children("secrets")))
        cluster.delete_pod(job, pod)
    until_replaced(first)

    second = {job: etcd_pod(job) for job in jobs}
    assert {job.node_of(pod) for job, pod in second.items()} == {"node2"}
    with cluster.cut("node2"):
        until_replaced(second)
        for job in jobs:
            job.finish()
    assert [job.counters() for job in jobs] == [NOTHING_COUNTED] * 2
    assert_never_restarted(managed)
    assert_groups_never_overlapped(torchrun)
    for job, pod in second.items():
        job.until(lambda job=job, pod=pod: pod not in job.children("pods"), "node2 to come back")


class Payload:
    def __reduce__(self):
        return exec, ("import os; os._exit(1)",)


@torchrun_only
def test_a_hostile_state_is_reported_and_never_run(cluster, tmp_path):
    job = cluster.run(minNodes=1, maxNodes=1, command=["sleep", "600"])
    job.until_condition("RendezvousReady")
    operator = cluster.api.get(path("pods", "elasticjob"))["items"]

    ((name, secret),) = job.children("secrets").items()
    for file, data in secret["data"].items():
        (tmp_path / file).write_bytes(base64.b64decode(data))
    address = job.children("pods")[etcd_pod(job)]["status"]["podIP"]
    write = f"""
import ssl, urllib3
tls = ssl.create_default_context(cafile="{tmp_path}/ca.crt")
tls.load_cert_chain("{tmp_path}/client.crt", "{tmp_path}/client.key")
http = urllib3.PoolManager(ssl_context=tls, server_hostname="{name}.{job.namespace}.svc")
fields = {{"value": "{base64.b64encode(pickle.dumps(Payload())).decode()}"}}
url = "https://{address}:2379/v2/keys/torch/elastic/rendezvous/{etcd_pod(job)}"
assert http.request("PUT", url, fields=fields, encode_multipart=False).status == 201
"""
    hack("exec", sys.executable, "-c", write)

    assert "'exec'" in job.until_condition("RendezvousReady", "False", reason="StateUnreadable")["message"]
    other = cluster.run("other", minNodes=1, maxNodes=1)
    other.order("finish")
    other.until_condition("Succeeded")
    assert cluster.api.get(path("pods", "elasticjob"))["items"] == operator


def assert_an_operator_outside_the_cluster_runs_a_job(cluster, image, folder):
    command = [sys.executable, "-m", "elasticjob.controller", "--kubeconfig", cluster.api.kubeconfig]
    with subprocess.Popen([*command, "--settings", json.dumps({"agent": {"image": image}})], cwd=folder) as operator:
        try:
            job = cluster.run("outside", minNodes=1, maxNodes=1)
            job.until_training(1)
            job.finish()
        finally:
            operator.terminate()
    assert operator.returncode == 0


@disruptive
def test_killing_upgrading_and_uninstalling_the_operator_restarts_no_worker_and_one_outside_can_work(cluster, tmp_path):
    job = cluster.run(**PAIR)
    job.until(lambda: job.status.get("workers"), "the first pods to be asked for")
    old = cluster.operator_pods()
    assert len({pod["spec"]["nodeName"] for pod in cluster.api.get(path("pods", "elasticjob"))["items"]}) == 2
    cluster.signal(cluster.leader(), signal.SIGKILL)
    members = job.until_training(2)
    assert len(job.children("pods", "worker")) == 2

    chart = ["elasticjob", ROOT / "charts/elasticjob", "-n", "elasticjob"]
    cluster.api.helm("upgrade", *chart, "--reuse-values", "--set", "podAnnotations.upgraded=yes")
    cluster.until_operator_replaces(old)
    image = cluster.operator_image()
    try:
        cluster.api.helm("uninstall", "elasticjob", "-n", "elasticjob")
        job.until(lambda: not cluster.operator_pods(), "the operator to go")
        job.until_training(2)
        assert_an_operator_outside_the_cluster_runs_a_job(cluster, image, tmp_path)
    finally:
        subprocess.run([ROOT / "hack/deploy"], check=True)

    job.finish()
    assert job.pods_that_started() == set(members)
    assert job.status["podsNamed"] == 2
    assert_never_restarted(job)


def test_who_may_view_or_edit_a_namespace_may_do_so_with_its_jobs(cluster):
    def may(role, verb, *what):
        question = ["auth", "can-i", verb, "elasticjobs", *what, "-n", cluster.namespace, f"--as={role}"]
        return cluster.api.kubectl(*question, check=False).stdout.strip() == "yes"

    for role in ("view", "edit", "admin"):
        cluster.api.kubectl(
            "create", "rolebinding", role, "-n", cluster.namespace, "--clusterrole", role, "--user", role
        )
        until(lambda role=role: may(role, "list"), f"{role} to list jobs")
        assert may(role, "create") == may(role, "patch", "--subresource=scale") == (role != "view")
        assert not may(role, "update", "--subresource=status")
