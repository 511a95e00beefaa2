"""A worker pod: the user's template as written, plus what the launcher needs."""

import copy

from elasticjob.api.job import WORKER, ElasticJob
from elasticjob.api.model import Json
from elasticjob.controller.resources import certificates, common, etcd, managed, torchrun
from elasticjob.controller.settings import Agent


def pod(job: ElasticJob, name: str, etcd_address: str, agent: Agent) -> Json:
    """The pod of the worker with that name."""
    template = copy.deepcopy(job.spec.template)
    spec, trainer = template["spec"], template["spec"]["containers"][0]

    spec["restartPolicy"] = "Never"  # a container that restarted in place would hide its failure
    trainer.setdefault("terminationMessagePolicy", "FallbackToLogsOnError")
    if any(worker.name == name and worker.surplus for worker in job.status.workers):
        spec["priorityClassName"] = job.spec.scheduling.surplus_priority_class_name
        for derived in ("priority", "preemptionPolicy"):  # admission refuses them unless they match the class
            spec.pop(derived, None)
    common.keep_off(job.status.faulty_nodes, spec)
    common.steer_away_from(job.status.avoided_nodes, spec)

    common.mount(spec, etcd.certificate_volume(job, "elasticjob-tls", certificates.CLIENT_FILES), common.TLS_PATH)
    # DataLoader workers and NCCL outgrow the runtime's 64 MiB.
    if not spec.get("hostIPC"):
        common.mount(spec, {"name": "elasticjob-shm", "emptyDir": {"medium": "Memory"}}, "/dev/shm")
    if trainer.get("securityContext", {}).get("readOnlyRootFilesystem"):
        common.mount(spec, {"name": "elasticjob-tmp", "emptyDir": {}}, "/tmp")  # torchrun writes there

    if job.spec.managed:
        managed.configure(job, spec, etcd_address, agent)
    else:
        torchrun.configure(job, spec, etcd_address)
    return {"apiVersion": "v1", "kind": "Pod", "metadata": _metadata(job, name, template), "spec": spec}


def _metadata(job: ElasticJob, name: str, template: Json) -> Json:
    own = template.get("metadata") or {}
    labels, annotations = own.get("labels") or {}, own.get("annotations") or {}
    # Workers talk by pod address, which a mesh with strict mutual TLS refuses.
    if common.ISTIO_INJECTION not in annotations:
        labels.setdefault(common.ISTIO_INJECTION, "false")
    metadata = common.metadata(job, name, WORKER)
    return metadata | {"labels": labels | metadata["labels"], "annotations": annotations}
