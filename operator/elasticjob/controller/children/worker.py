"""A worker pod: the user's template as written, plus what the launcher needs."""

import copy

from elasticjob.api.job import WORKER, ElasticJob
from elasticjob.api.model import Json
from elasticjob.controller.children import certificates, common, etcd, torchrun

_TLS_PATH = "/var/run/elasticjob/tls"


def pod(job: ElasticJob, name: str, etcd_address: str) -> Json:
    template = copy.deepcopy(job.spec.template)
    spec, trainer = template["spec"], template["spec"]["containers"][0]

    spec["restartPolicy"] = "Never"  # a container that restarted in place would hide its failure
    trainer.setdefault("terminationMessagePolicy", "FallbackToLogsOnError")
    # The run lives and dies with this etcd pod. Naming its address spares torchrun, which gives up at
    # its first failed request, from a DNS record or a proxy rule that is not there yet.
    spec.setdefault("hostAliases", []).append({"ip": etcd_address, "hostnames": [etcd.host(job)]})
    common.steer_away_from(job.status.avoided_nodes, spec)

    _mount(spec, etcd.certificate_volume(job, "elasticjob-tls", certificates.CLIENT_FILES), _TLS_PATH)
    # DataLoader workers and NCCL outgrow the runtime's 64 MiB.
    if not spec.get("hostIPC"):
        _mount(spec, {"name": "elasticjob-shm", "emptyDir": {"medium": "Memory"}}, "/dev/shm")
    if trainer.get("securityContext", {}).get("readOnlyRootFilesystem"):
        _mount(spec, {"name": "elasticjob-tmp", "emptyDir": {}}, "/tmp")  # torchrun writes there

    _set_env(trainer, torchrun.required_env(job, _TLS_PATH), torchrun.default_env(job))
    return {"apiVersion": "v1", "kind": "Pod", "metadata": _metadata(job, name, template), "spec": spec}


def _metadata(job: ElasticJob, name: str, template: Json) -> Json:
    own = template.get("metadata") or {}
    labels, annotations = own.get("labels") or {}, own.get("annotations") or {}
    # Workers talk by pod address, which a mesh with strict mutual TLS refuses.
    if common.ISTIO_INJECTION not in annotations:
        labels.setdefault(common.ISTIO_INJECTION, "false")
    metadata = common.metadata(job, name, WORKER)
    return metadata | {"labels": labels | metadata["labels"], "annotations": annotations}


def _mount(spec: Json, volume: Json, path: str) -> None:
    """Mount a volume in the trainer, unless the user has put something there."""
    mounts = spec["containers"][0].setdefault("volumeMounts", [])
    if all(mount.get("mountPath", "").rstrip("/") != path for mount in mounts):
        mounts.append({"name": volume["name"], "mountPath": path})
        spec.setdefault("volumes", []).append(volume)


def _set_env(container: Json, required: list[Json], defaults: list[Json]) -> None:
    """Ours come first, so that the user's variables can refer to them."""
    reserved = {variable["name"] for variable in required}
    own = [variable for variable in container.get("env", []) if variable.get("name") not in reserved]
    overridden = {variable.get("name") for variable in own}
    container["env"] = [*required, *(v for v in defaults if v["name"] not in overridden), *own]
