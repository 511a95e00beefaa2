"""The local cluster as the end-to-end tests use it: it runs jobs, and inflicts faults on them."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from elasticjob.controller.kube.client import path
from tests.e2e.probe_job import ProbeJob, small_disk_folder
from tests.support.api import ROOT, Api
from tests.support.processes import send_signal, with_arguments, with_variable
from tests.support.sharded.s3 import S3
from tests.support.waiting import until

SCRIPTS = Path(__file__).with_name("scripts")
PROBE = SCRIPTS / "probe.py"
LAUNCHERS = ("Managed", "Torchrun")
WORKER_NODES = ("node3", "node4", "node5")
HUB = "10.200.0.1"  # the address of the cluster's own network, as hack/cluster has it
OPERATOR = "/apis/apps/v1/namespaces/elasticjob/deployments/elasticjob"
WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"
LEASE = path("leases", "elasticjob", "elasticjob")

both_launchers = pytest.mark.parametrize("cluster", LAUNCHERS, indirect=True)
# For tests that cut a node or stop the operator. No other end-to-end test runs beside them.
disruptive = pytest.mark.xdist_group("disruptive")
torchrun_only = pytest.mark.parametrize("cluster", ["Torchrun"], indirect=True)


class Cluster:
    """Whatever a test does through this is undone when the test ends."""

    def __init__(self, launcher):
        self.launcher, self.managed = launcher, launcher == "Managed"
        self.api = Api(os.environ["KUBECONFIG"])
        self.trainer_image = os.environ["TRAINER_IMAGE"]
        self.undo, self.jobs = ExitStack(), []
        self.namespace = self.new_namespace()
        self.lend(*WORKER_NODES)
        self.undo.callback(self.lend, *WORKER_NODES, room=False)

    def new_namespace(self, labels=None):
        name = self.api.create_namespace(labels)
        self.undo.callback(self._remove_namespace, name)
        return name

    def run(self, name="job", command=("torchrun", "{script}"), container=None, pod=None, **spec):
        """Starts the probe, or that `script`. The probe imports torch only with `gloo=True` or `warm=True`."""
        script = spec.pop("script", PROBE)
        if not spec.pop("gloo", spec.get("warm")) and script == PROBE:
            assert "prepare" not in spec
            spec["prepare"] = lambda folder: (folder / "no-torch").touch()
        spec.setdefault("launcher", self.launcher)
        container = container or {}
        if not spec.pop("warm", False):
            # The threads that numpy starts would spin through each import of torch. A warm start has to cope with them.
            container = {"env": [{"name": "OPENBLAS_NUM_THREADS", "value": "1"}]} | container
            if spec["launcher"] == "Managed":
                spec["warmStart"] = False  # for the probe, warming up costs more than it saves in a short test
        namespace = spec.pop("namespace", self.namespace)
        pod = {"nodeSelector": {self.namespace: "room"}} | (pod or {})
        self.jobs.append(ProbeJob(self.api, namespace, name, command, container, pod, script, **spec))
        return self.jobs[-1]

    def run_with_each_launcher(self, **spec):
        """Starts a Managed job and a Torchrun job, so that one fault tests both. Each has a namespace of its own."""
        return [self.run(namespace=self.new_namespace(), launcher=launcher, **spec) for launcher in LAUNCHERS]

    def claim(self, name, folder):
        """A ReadWriteMany claim on that shared folder."""
        shared = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        volume = shared | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(folder)}}
        self.api.send("POST", "/api/v1/persistentvolumes", {"metadata": {"name": self.namespace}, "spec": volume})
        self.undo.callback(self.api.send, "DELETE", f"/api/v1/persistentvolumes/{self.namespace}")
        claim = shared | {"resources": {"requests": {"storage": "1Gi"}}, "volumeName": self.namespace}
        where = f"/api/v1/namespaces/{self.namespace}/persistentvolumeclaims"
        self.api.send("POST", where, {"metadata": {"name": name}, "spec": claim})

    def delete_pod(self, job, pod, grace=None):
        self.api.send(
            "DELETE", path("pods", job.namespace, pod), {"kind": "DeleteOptions", "gracePeriodSeconds": grace}
        )

    def evict_pod(self, job, pod):
        """As `kubectl drain` does."""
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        self.api.send("POST", f"{path('pods', job.namespace, pod)}/eviction", eviction)

    def lend(self, *nodes, room=True):
        """Give this test's jobs room on these nodes, or take it away. It is a cordon that no other test sees."""
        for node in nodes:
            self.api.patch(
                f"/api/v1/nodes/{node}", {"metadata": {"labels": {self.namespace: "room" if room else None}}}
            )

    @contextmanager
    def tainted(self, node, key):
        self.api.kubectl("taint", "node", node, f"{key}:NoSchedule")
        try:
            yield
        finally:
            self.api.kubectl("taint", "node", node, f"{key}-")

    @contextmanager
    def cut(self, node):
        hack("cut", node)
        try:
            yield
        finally:
            hack("mend", node)

    @contextmanager
    def limited(self, node, rate):
        hack("limit", node, rate)
        try:
            yield
        finally:
            hack("unlimit", node)

    @contextmanager
    def blocked(self, job, source, target):
        """Drops what one of the job's pods sends to another. If either has no address, there is nothing to drop."""
        pods = job.children("pods")
        addresses = [pods.get(name, {}).get("status", {}).get("podIP") for name in (source, target)]
        with ExitStack() as mend:
            if all(addresses):
                rule = pods[source]["spec"]["nodeName"], *addresses
                hack("block", *rule, check=False)  # the same rule may be there already
                mend.callback(hack, "unblock", *rule, check=False)
            yield

    @contextmanager
    def link_broken(self, job, one, other):
        with self.blocked(job, one, other), self.blocked(job, other, one):
            yield

    @contextmanager
    def slow_webhook(self, job, seconds):
        """Each pod that is created in the job's namespace waits that long for a webhook that never answers."""
        listen = "import socket, sys; s = socket.create_server(('127.0.0.1', 0)); print(s.getsockname()[1]); input()"
        command = [ROOT / "hack/cluster", "exec", sys.executable, "-uc", listen]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as listener:
            webhook = {
                "name": "slow.elasticjob.dev",
                "clientConfig": {"url": f"https://127.0.0.1:{int(listener.stdout.readline())}"},
                "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}],
                "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": job.namespace}},
                "timeoutSeconds": seconds,
                "failurePolicy": "Ignore",
                "sideEffects": "None",
                "admissionReviewVersions": ["v1"],
            }
            created = self.api.send("POST", WEBHOOKS, {"metadata": {"generateName": "slow-"}, "webhooks": [webhook]})
            try:
                until(lambda: self._is_slow_to_admit(job), "the API server to call the webhook")
                yield
            finally:
                self.api.send("DELETE", f"{WEBHOOKS}/{created['metadata']['name']}")
                listener.communicate("\n")

    @contextmanager
    def small_disk_full(self):
        filler = small_disk_folder() / "filler"
        hack("exec", "dd", "if=/dev/zero", f"of={filler}", "bs=4k", check=False)  # until it fails
        try:
            yield
        finally:
            hack("exec", "rm", "-f", filler)

    def bucket(self):
        """Starts an S3 server that pods can reach. Returns it, and the arguments of `run` for a job that uses it."""
        folder = Path(tempfile.mkdtemp(dir=os.environ["SHARED_DIR"]))
        self.undo.callback(shutil.rmtree, folder)
        s3 = self.undo.enter_context(S3(folder, HUB, [ROOT / "hack/cluster", "exec"]))
        env = [{"name": name, "value": value} for name, value in (s3.variables | {"PYTHONPATH": "/frameworks"}).items()]
        return s3, {"container": {"env": env}, "mounts": {"frameworks": os.environ["FRAMEWORKS"]}}

    def processes(self, pod):
        """The process ids, on the host, of what runs in that pod's containers."""
        return with_variable(f"HOSTNAME={pod}")

    def signal(self, pod, number):
        pids = self.processes(pod)
        assert pids, f"nothing runs in {pod}"
        send_signal(pids, number)

    @contextmanager
    def frozen(self, pod):
        self.signal(pod, signal.SIGSTOP)
        try:
            yield
        finally:
            send_signal(self.processes(pod), signal.SIGCONT)

    @contextmanager
    def kubelet_frozen(self, node):
        """Its pods run on, and hear of no deletion."""
        kubeconfig = Path(os.environ["KUBECONFIG"]).with_name(f"{node}.conf")
        (pid,) = with_arguments("kubelet", str(kubeconfig))
        send_signal([pid], signal.SIGSTOP)
        try:
            yield
        finally:
            send_signal([pid], signal.SIGCONT)

    def operator_pods(self):
        return [pod["metadata"]["name"] for pod in self.api.get(path("pods", "elasticjob"))["items"]]

    def leader(self):
        """Its pod's name."""
        lease = self.api.get(LEASE) or {"spec": {}}
        return lease["spec"].get("holderIdentity", "").partition("_")[0]

    def operator_image(self):
        return self.api.get(OPERATOR)["spec"]["template"]["spec"]["containers"][0]["image"]

    @contextmanager
    def operator_down(self):
        """It is killed, with no chance to finish what it was doing."""
        pods = self.operator_pods()
        pids = [pid for pod in pods for pid in self.processes(pod)]
        send_signal(pids, signal.SIGSTOP)
        self.api.patch(OPERATOR, {"spec": {"replicas": 0}})
        until(lambda: not self.api.get(OPERATOR)["status"].get("replicas"), "its pods to be deleted")
        send_signal(pids, signal.SIGKILL)
        try:
            yield
        finally:
            self.api.send("DELETE", LEASE)  # or each test would sit it out
            self.api.patch(OPERATOR, {"spec": {"replicas": 2}})
            self.until_operator_replaces(pods)

    def until_operator_replaces(self, old_pods):
        def replaced():
            pods, ready = set(self.operator_pods()), self.api.get(OPERATOR)["status"].get("readyReplicas")
            return not pods & set(old_pods) and ready == len(pods) == 2 and self.leader() in pods

        until(replaced, "a new operator")

    def _is_slow_to_admit(self, job):
        words = ["run", "trial", "-n", job.namespace, "--image=none", "--dry-run=server", "--request-timeout=1s"]
        return self.api.kubectl(*words, check=False).returncode

    def _remove_namespace(self, name):
        """The next test gets the cores to itself."""
        self.api.send("DELETE", path("elasticjobs", name))
        pods = self.api.send("DELETE", path("pods", name), {"kind": "DeleteOptions", "gracePeriodSeconds": 0}) or {}
        for pod in pods.get("items") or []:
            send_signal(self.processes(pod["metadata"]["name"]), signal.SIGKILL)
        self.api.send("DELETE", f"/api/v1/namespaces/{name}")


def hack(*arguments, check=True):
    return subprocess.run([ROOT / "hack/cluster", *arguments], check=check, capture_output=True, text=True).stdout
