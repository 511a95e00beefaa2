"""What all of a job's children have in common."""

from collections.abc import Sequence

from elasticjob.api.job import API_VERSION, KIND, ElasticJob
from elasticjob.api.model import Json

ISTIO_INJECTION = "sidecar.istio.io/inject"

RESTRICTED_CONTAINER: Json = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,
    "runAsNonRoot": True,
    "runAsUser": 65532,
    "seccompProfile": {"type": "RuntimeDefault"},
}


def metadata(job: ElasticJob, name: str, role: str) -> Json:
    owner = {"apiVersion": API_VERSION, "kind": KIND, "name": job.metadata.name, "uid": job.metadata.uid}
    return {
        "name": name,
        "namespace": job.metadata.namespace,
        "labels": job.labels(role),
        "ownerReferences": [owner | {"controller": True}],
    }


def owner_uid(child: Json) -> str | None:
    owners = child["metadata"].get("ownerReferences", [])
    return next((owner["uid"] for owner in owners if owner.get("controller") and owner["kind"] == KIND), None)


def steer_away_from(nodes: Sequence[str], pod_spec: Json) -> None:
    """Only a preference: a machine that went silent may be all there is, and may be well again."""
    if nodes:
        elsewhere = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes]
        affinity = pod_spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
        terms = affinity.setdefault("preferredDuringSchedulingIgnoredDuringExecution", [])
        terms.append({"weight": 100, "preference": {"matchFields": elsewhere}})
