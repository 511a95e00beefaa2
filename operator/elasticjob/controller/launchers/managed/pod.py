"""Sets up a worker pod to run the agent."""

import json
import zlib

from elasticjob.api import command
from elasticjob.api.job import ElasticJob
from elasticjob.api.model import Json
from elasticjob.controller.etcd import manifests as etcd
from elasticjob.controller.objects import common
from elasticjob.controller.settings import AgentSettings
from elasticjob.protocol.environment import CHECKPOINT_URL_VARIABLE, MACHINE_VARIABLE, RUN_VARIABLE, TRAINER_VARIABLE

_HOME = "/elasticjob"
_VOLUME = "elasticjob-agent"
# A pod asks for the larger of its init containers' and its containers' resources, so this costs nothing
# unless the trainer asks for none. With requests equal to limits it suits any quota, and keeps a Guaranteed pod so.
_RESOURCES = {"cpu": "250m", "memory": "64Mi"}


def configure(job: ElasticJob, pod_spec: Json, service_address: str, agent: AgentSettings) -> None:
    """Adds the init container that copies the agent into the pod, and runs the trainer's command through the agent."""
    trainer = pod_spec["containers"][0]
    trainer["command"] = [f"{_HOME}/launch", *command.under_torchrun(job.spec)]
    trainer.pop("args", None)
    grace = pod_spec.setdefault("terminationGracePeriodSeconds", job.spec.grace_seconds)
    required = agent_variables(job, f"{etcd.host(job)}:{etcd.PORT}", service_address, common.TLS_PATH, grace)
    common.set_env(trainer, [*common.variables(required), *_from_the_pod()], common.variables(default_variables(job)))

    common.mount(pod_spec, {"name": _VOLUME, "emptyDir": {}}, _HOME)
    pod_spec.setdefault("initContainers", []).append(installer(job, agent))
    for secret in agent.image_pull_secrets:
        if secret not in pod_spec.setdefault("imagePullSecrets", []):
            pod_spec["imagePullSecrets"].append(secret)


def installer(job: ElasticJob, agent: AgentSettings) -> Json:
    """Builds the init container that installs the agent. It runs as the pod's user if set, or else as its image's."""
    is_root = (job.spec.template["spec"].get("securityContext") or {}).get("runAsUser") == 0
    return {
        "name": "elasticjob-agent",
        "image": job.status.agent_image or agent.image,
        "imagePullPolicy": agent.image_pull_policy,
        "command": ["python", "-m", "elasticjob.agent.install", _HOME],
        "resources": {"requests": _RESOURCES, "limits": _RESOURCES} if job.spec.trainer.get("resources") else {},
        "securityContext": common.RESTRICTED_CONTAINER | {"runAsNonRoot": not is_root},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": _VOLUME, "mountPath": _HOME}],
    }


def agent_variables(job: ElasticJob, endpoint: str, address: str, tls: str, pod_grace: int) -> dict[str, object]:
    """Returns the agent's environment variables, with None for those that stay unset. `tls` is a directory."""
    spec = job.spec
    trainer = json.dumps([spec.trainer.get(field) for field in ("image", "env", "envFrom")], sort_keys=True)
    return {
        TRAINER_VARIABLE: zlib.crc32(trainer.encode()),
        "ELASTICJOB_ETCD": endpoint,
        "ELASTICJOB_ETCD_ADDRESS": address,
        "ELASTICJOB_TLS": tls,
        RUN_VARIABLE: job.child_name("run"),
        CHECKPOINT_URL_VARIABLE: spec.checkpoint_url,
        "ELASTICJOB_HEARTBEAT_TIMEOUT": spec.heartbeat_timeout_seconds,
        "ELASTICJOB_POD_GRACE": pod_grace,
        "ELASTICJOB_PROCS_PER_NODE": spec.procs_per_node,
        "ELASTICJOB_COUNTS_DEVICES": "true" if command.counts_devices(spec) else None,
        "ELASTICJOB_WARM_START": "false" if spec.warm_start is False else None,
        "ELASTICJOB_NODE_CHECK": "false" if spec.node_check is False else None,
        # If a torchrun bypasses the agent, this unknown backend makes it fail instead of training alone.
        "PET_RDZV_BACKEND": "elasticjob",
        "PET_RDZV_ENDPOINT": endpoint,
    }


def default_variables(job: ElasticJob) -> dict[str, object]:
    """Returns the environment variables that the pod template may override."""
    spec = job.spec
    # The agent never reads PET_NNODES, but commands that were written for other operators pass it on.
    return {
        "PET_NNODES": f"{spec.min_nodes}:{spec.max_nodes}",
        "PET_NPROC_PER_NODE": "auto" if command.counts_devices(spec) else command.default_procs_per_node(spec),
    }


def _from_the_pod() -> list[Json]:
    return [
        common.variable_from_pod("ELASTICJOB_POD_NAME", "metadata.name"),
        common.variable_from_pod("ELASTICJOB_POD_IP", "status.podIP"),
        common.variable_from_pod(MACHINE_VARIABLE, "spec.nodeName"),
        {"name": "ELASTICJOB_CPU_LIMIT", "valueFrom": {"resourceFieldRef": {"resource": "limits.cpu"}}},
    ]
