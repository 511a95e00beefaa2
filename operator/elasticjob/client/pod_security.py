"""Lets the pods of `run` pass restricted Pod Security, in a namespace that enforces it.

Elsewhere they stay as they are, because most images of PyTorch run as root, which that level forbids.
"""

from contextlib import suppress

from elasticjob.api.model import Json
from elasticjob.client.errors import ClientError
from elasticjob.client.kubectl import Kubectl

_LEVEL = r"--output=jsonpath={.metadata.labels.pod-security\.kubernetes\.io/enforce}"


def meet(kubectl: Kubectl, pod_spec: Json) -> None:
    """Adds the security contexts that the namespace asks for. It adds none if the user may not read the namespace."""
    with suppress(ClientError):
        own = ("config", "view", "--minify", "--output=jsonpath={..namespace}")
        namespace = kubectl.namespace or kubectl.output(*own).decode() or "default"
        if kubectl.output("get", "namespace", _LEVEL, "--", namespace) == b"restricted":
            pod_spec["securityContext"] = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
            for container in (*pod_spec.get("initContainers", ()), *pod_spec["containers"]):
                container["securityContext"] = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
