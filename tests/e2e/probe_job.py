"""A job on the local cluster whose script logs its steps, and is steered, through a shared folder."""

import os
import shutil
import tempfile
from pathlib import Path

from elasticjob.controller.kube.client import path
from tests.support.api import Job, manifest
from tests.support.jobs.probed import Probed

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
# The pods begin on machines of their own, and may share one later.
SPREAD = {
    "podAntiAffinity": {
        "preferredDuringSchedulingIgnoredDuringExecution": [
            {"weight": 100, "podAffinityTerm": term}
            for term in ONE_TO_A_NODE["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        ]
    }
}


class ProbeJob(Probed, Job):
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
        self.use_folder(Path(tempfile.mkdtemp(dir=os.environ["SHARED_DIR"])))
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

    def node_of(self, pod):
        return self.api.get(path("pods", self.namespace, pod))["spec"]["nodeName"]

    def log(self, pod):
        return self.api.kubectl("logs", "-n", self.namespace, pod, "-c", "trainer", "--tail=200", check=False).stdout

    def explain(self):
        logs = [f"--- {pod}\n{self.log(pod)[-2500:]}" for pod in self.children("pods", "worker")]
        return "\n".join([super().explain(), *logs])


def small_disk_folder():
    """Only the cluster's own processes see what is in it."""
    return Path(os.environ["SHARED_DIR"]).with_name("small")
