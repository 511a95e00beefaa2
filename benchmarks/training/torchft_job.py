"""The measured script under torchft, in the pods that an ElasticJob would have, with no operator."""

import copy
import itertools
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

from elasticjob.controller.kube.client import path
from tests.e2e.cluster import Cluster
from tests.support.api import ROOT

# The shell stands in for torchrun, which would take longer to start a killed process again.
_RESTARTING = (
    "trap 'kill $child; wait; exit' TERM; while :; do python /shared/train.py /shared & child=$!; wait $child; done"
)


@contextmanager
def running(env, nodes, join_timeout, timeout, heartbeat_timeout):
    """The timeouts are the lighthouse's for a late member, that of each operation, and that of a heartbeat."""
    packages = subprocess.check_output([ROOT / "hack/setup", "torchft"], text=True).strip()
    cluster = Cluster("Managed")
    with cluster.undo:
        template = cluster.run(script=Path(__file__).with_name("train.py"), mounts={"torchft": packages}, suspend=True)
        job = TorchftJob(template)
        lighthouse = [
            *(
                "python",
                "/torchft/bin/torchft_lighthouse",
                "--bind=0.0.0.0:29510",
                "--min_replicas=1",
                "--quorum_tick_ms=10",
            ),
            *(f"--join_timeout_ms={1000 * join_timeout:.0f}", f"--heartbeat_timeout_ms={1000 * heartbeat_timeout}"),
        ]
        address = job.start("lighthouse", lighthouse, {}, nodeName="node1", nodeSelector=None)
        job.env = env | {"CONTENDER": "torchft", "TIMEOUT": timeout, "TORCHFT_LIGHTHOUSE": f"http://{address}:29510"}
        job.edit(replicas=nodes)
        yield cluster, job


class TorchftJob:
    """It has as much of a `ProbeJob` as the benchmarks use. The job that it is given stays suspended."""

    def __init__(self, template):
        self._template, self._members, self._serials = template, [], itertools.count()
        self.api, self.namespace, self.env, self.status = template.api, template.namespace, {}, {}
        self.steps, self.node_of, self.until = template.steps, template.node_of, template.until

    def members(self):
        return list(self._members)

    def edit(self, replicas):
        while len(self._members) > replicas:
            self.api.send("DELETE", path("pods", self.namespace, self._members.pop()))
        while len(self._members) < replicas:
            self._members.append(name := f"torchft-{next(self._serials)}")
            self.start(name, ["sh", "-c", _RESTARTING], self.env, labels={"elasticjob.dev/role": "worker"})

    def until_training(self, nodes, timeout=120):
        def training():
            latest = [steps[-1] for steps in map(self.steps, self._members) if steps]
            return sum(step.time > since and step.world == nodes for step in latest) == nodes and self.members()

        since = time.time()
        return self.until(training, f"training on {nodes} nodes", timeout)

    def start(self, name, command, env, labels=None, **fields):
        """Creates a pod, and returns its address."""
        spec = copy.deepcopy(self.api.get(self._template.path)["spec"]["template"]["spec"]) | fields
        variables = [{"name": key, "value": str(value)} for key, value in (env | {"PYTHONPATH": "/torchft"}).items()]
        address = {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
        spec["containers"][0] |= {"command": command, "env": [*variables, address]}
        self.api.send(
            "POST", path("pods", self.namespace), {"metadata": {"name": name, "labels": labels}, "spec": spec}
        )
        return self.until(
            lambda: self.api.get(path("pods", self.namespace, name))["status"].get("podIP"), f"{name} to start"
        )
