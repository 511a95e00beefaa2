"""A job on the local cluster whose script logs its steps, and is steered, through a shared folder."""

import os
import shutil
import tempfile
import time
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from elasticjob.controller.kube.client import path
from tests.support.api import Job, manifest

HEARTBEAT_TIMEOUT = 5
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


class Step(NamedTuple):
    time: float
    rank: int
    world: int
    pid: int
    group: str
    number: int = 0  # not every script logs it


class ProbeJob(Job):
    """`{script}` in a command stands for the script and its folder."""

    def __init__(
        self,
        api,
        namespace,
        name,
        command,
        container,
        pod,
        script,
        sidecar=False,
        small_disk=False,
        mounts=None,
        prepare=None,
        **spec,
    ):
        self._steps = {}
        self.folder = Path(tempfile.mkdtemp(dir=os.environ["SHARED_DIR"]))
        for folder in (self.folder, self.folder / "steps", self.folder / "starts"):
            folder.mkdir(exist_ok=True)
            folder.chmod(0o777)
        shutil.copy(script, self.folder / "train.py")
        if prepare:
            prepare(self.folder)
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
        if small_disk:  # for its checkpoints
            source = {"path": str(small_disk_folder() / self.folder.name), "type": "DirectoryOrCreate"}
            pod["volumes"].append({"name": "saved", "hostPath": source})
            container["volumeMounts"].append({"name": "saved", "mountPath": "/shared/saved"})
        for volume, source in (mounts or {}).items():
            pod["volumes"].append({"name": volume, "hostPath": {"path": source}})
            container["volumeMounts"].append({"name": volume, "mountPath": f"/{volume}", "readOnly": True})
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


def small_disk_folder():
    """Only the cluster's own processes see what is in it."""
    return Path(os.environ["SHARED_DIR"]).with_name("small")


def timestamp(text):
    return datetime.fromisoformat(text).timestamp()
