"""The local cluster as the end-to-end tests use it: jobs that run the probe, and faults to inflict on them."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import pytest

from elasticjob.controller.kube.client import path
from tests.support.api import ROOT, Api, Job, manifest
from tests.support.processes import send_signal, with_variable
from tests.support.waiting import until

SCRIPTS = Path(__file__).with_name("scripts")
HEARTBEAT_TIMEOUT = 5
WORKER_NODES = ("node3", "node4", "node5")
OPERATOR = "/apis/apps/v1/namespaces/elasticjob/deployments/elasticjob"
LEASE = path("leases", "elasticjob", "elasticjob")
ONE_TO_A_NODE = {
    "podAntiAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": [
            {
                "topologyKey": "kubernetes.io/hostname",
                "labelSelector": {"matchLabels": {"elasticjob.dev/role": "worker"}},
            }
        ]
    }
}

both_launchers = pytest.mark.parametrize("cluster", ["Managed", "Torchrun"], indirect=True)
# For tests that cut a node or stop the operator. No other end-to-end test runs beside them.
disruptive = pytest.mark.xdist_group("disruptive")
torchrun_only = pytest.mark.parametrize("cluster", ["Torchrun"], indirect=True)


class Step(NamedTuple):
    time: float
    rank: int
    world: int
    pid: int
    group: str
    number: int = 0  # only the benchmarks log it


class ProbeJob(Job):
    """`{script}` in a command stands for the script and its folder."""

    def __init__(self, api, namespace, name, command, container, pod, script, sidecar=False, **spec):
        self._steps = {}
        self.folder = Path(tempfile.mkdtemp(dir=os.environ["SHARED_DIR"]))
        for folder in (self.folder, self.folder / "steps", self.folder / "starts"):
            folder.mkdir(exist_ok=True)
            folder.chmod(0o777)
        shutil.copy(script, self.folder / "train.py")
        words = ["/shared/train.py", "/shared"]
        command = [
            part for w in command for part in (words if w == "{script}" else [w.replace("{script}", " ".join(words))])
        ]
        container = {
            "image": os.environ["TRAINER_IMAGE"],
            "command": command,
            "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
        } | container
        pod = {"volumes": [{"name": "shared", "hostPath": {"path": str(self.folder)}}], "affinity": ONE_TO_A_NODE} | pod
        spec = {"heartbeatTimeoutSeconds": HEARTBEAT_TIMEOUT} | spec
        body = manifest(name, container, pod, **spec)
        if sidecar:
            waits = "trap exit TERM; sleep 600 & wait"
            extra = {"name": "sidecar", "image": container["image"], "command": ["sh", "-c", waits]}
            body["spec"]["template"]["spec"]["containers"].append(extra)
        super().__init__(api, namespace, body)

    def order(self, name, text=""):
        (self.folder / f".{name}").write_text(text)
        (self.folder / f".{name}").rename(self.folder / name)

    def steps(self, pod):
        """Only new lines are parsed, or waiting for a step would take a core from the job."""
        file, steps = self.folder / "steps" / pod, self._steps.setdefault(pod, [])
        for line in file.read_text().split("\n")[len(steps) : -1] if file.exists() else []:
            at, rank, world, pid, group, *number = line.split()
            steps.append(Step(float(at), int(rank), int(world), int(pid), group, *map(int, number)))
        return list(steps)

    def total_steps(self):
        return sum(len(self.steps(file.name)) for file in (self.folder / "steps").iterdir())

    def pods_that_started(self):
        return {file.name for file in (self.folder / "starts").iterdir()}

    def members(self, status=None):
        """The latest round's pods, in rank order."""
        ranked = [worker for worker in (status or self.status).get("workers", []) if "rank" in worker]
        return [worker["name"] for worker in sorted(ranked, key=lambda worker: worker["rank"])]

    def node_of(self, pod):
        return self.api.get(path("pods", self.namespace, pod))["spec"]["nodeName"]

    def until_training(self, nodes, after_round=0, timeout=120):
        """Until the status says so and every member has really stepped since. Returns the members."""

        def training():
            members = self.members(status := self.status)
            if status.get("nodes") != nodes or status["round"] <= after_round or len(members) != nodes:
                return None
            latest = [steps[-1] for steps in map(self.steps, members) if steps and steps[-1].time > since]
            return (
                len(latest) == nodes and len({step.group for step in latest}) == 1 and fresh(status, latest) and members
            )

        def fresh(status, latest):
            return all(step.time > timestamp(status["history"][-1]["startTime"]) for step in latest)

        since = time.time()
        return self.until(training, f"training on {nodes} nodes", timeout)

    def finish(self):
        self.order("finish")
        self.until_condition("Succeeded")

    def counters(self):
        status = self.status
        return {"failures": status["failures"], "evictions": status["evictions"]}

    def log(self, pod):
        return self.api.kubectl("logs", "-n", self.namespace, pod, "-c", "trainer", "--tail=200", check=False).stdout

    def explain(self):
        logs = [f"--- {pod}\n{self.log(pod)[-2500:]}" for pod in self.children("pods", "worker")]
        return "\n".join([super().explain(), *logs])


def timestamp(text):
    return datetime.fromisoformat(text).timestamp()


class Cluster:
    """Whatever a test does through this is undone when the test ends."""

    def __init__(self, launcher):
        self.launcher, self.managed = launcher, launcher == "Managed"
        self.api = Api(os.environ["KUBECONFIG"])
        self.trainer_image = os.environ["TRAINER_IMAGE"]
        self.undo = ExitStack()
        self.namespace = self.new_namespace()
        self.lend(*WORKER_NODES)
        self.undo.callback(self.lend, *WORKER_NODES, room=False)

    def new_namespace(self, labels=None):
        name = self.api.create_namespace(labels)
        self.undo.callback(self._remove_namespace, name)
        return name

    def run(self, name="job", command=("torchrun", "{script}"), container=None, pod=None, **spec):
        script = spec.pop("script", SCRIPTS / "probe.py")
        spec.setdefault("launcher", self.launcher)
        if not spec.pop("warm", False) and spec["launcher"] == "Managed":
            spec["warmStart"] = False  # for the probe, warming up costs more than it saves in a short test
        namespace = spec.pop("namespace", self.namespace)
        pod = {"nodeSelector": {self.namespace: "room"}} | (pod or {})
        return ProbeJob(self.api, namespace, name, command, container or {}, pod, script, **spec)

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
    def cut(self, node):
        hack("cut", node)
        try:
            yield
        finally:
            hack("mend", node)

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

    def _remove_namespace(self, name):
        """The next test gets the cores to itself."""
        self.api.send("DELETE", path("elasticjobs", name))
        pods = self.api.send("DELETE", path("pods", name), {"kind": "DeleteOptions", "gracePeriodSeconds": 0}) or {}
        for pod in pods.get("items") or []:
            send_signal(self.processes(pod["metadata"]["name"]), signal.SIGKILL)
        self.api.send("DELETE", f"/api/v1/namespaces/{name}")


def hack(*arguments):
    return subprocess.run([ROOT / "hack/cluster", *arguments], check=True, capture_output=True, text=True).stdout
