"""Builds a worker pod from the user's template as written, plus what the launcher needs."""

import copy
from collections.abc import Sequence

from elasticjob.api.job import MARKER, WORKER, ElasticJob
from elasticjob.api.model import Json
from elasticjob.controller.etcd import certificates
from elasticjob.controller.etcd import manifests as etcd
from elasticjob.controller.gangs import gang, pod_group
from elasticjob.controller.launchers.managed import pod as managed
from elasticjob.controller.launchers.torchrun import pod as torchrun
from elasticjob.controller.objects import common
from elasticjob.controller.settings import AgentSettings


def pod(job: ElasticJob, name: str, etcd_address: str, agent: AgentSettings, avoided: Sequence[str] = ()) -> Json:
    """Returns the pod of the worker with that name. `avoided` has the machines that any job has proved faulty."""
    spec, scheduling = copy.deepcopy(job.spec.template["spec"]), job.spec.scheduling
    worker, trainer = next(worker for worker in job.status.workers if worker.name == name), spec["containers"][0]

    spec["restartPolicy"] = "Never"  # a container that restarted in place would hide its failure
    trainer.setdefault("terminationMessagePolicy", "FallbackToLogsOnError")
    if worker.surplus and scheduling.surplus_priority_class_name:
        spec["priorityClassName"] = scheduling.surplus_priority_class_name
        for derived in ("priority", "preemptionPolicy"):  # admission refuses them unless they match the class
            spec.pop(derived, None)
    if job.status.faulty_nodes:
        common.keep_apart_from(job, MARKER, spec)
    others = [*job.status.avoided_nodes, *job.status.faulty_nodes, *avoided]  # a marker may be refused
    common.steer_away_from(list(dict.fromkeys(others)), spec)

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
    body = {"apiVersion": "v1", "kind": "Pod", "metadata": _metadata(job, name), "spec": spec}
    if scheduling.pod_group:
        pod_group.join(job, scheduling.pod_group, body, gang.is_member(job.spec, worker))
    return body


def _metadata(job: ElasticJob, name: str) -> Json:
    labels, annotations = job.spec.template_metadata("labels"), job.spec.template_metadata("annotations")
    metadata = common.metadata(job, name, WORKER)
    metadata |= {"labels": labels | metadata["labels"], "annotations": annotations}
    common.keep_out_of_meshes(metadata)
    return metadata
