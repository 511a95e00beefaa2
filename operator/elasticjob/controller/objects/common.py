"""Builds the parts that a job's child objects share: metadata, security context, affinity and variables."""

from collections.abc import Mapping, Sequence

from elasticjob.api.job import API_VERSION, KIND, ElasticJob
from elasticjob.api.model import Json
from elasticjob.protocol import authentication

TLS_PATH = authentication.TLS_PATH
SAFE_TO_EVICT = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"}  # or the pod would keep its machine alive
_ISTIO_INJECTION = "sidecar.istio.io/inject"

# It sets no runAsUser, because OpenShift assigns a user and refuses any other.
RESTRICTED_CONTAINER: Json = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,
    "runAsNonRoot": True,
    "seccompProfile": {"type": "RuntimeDefault"},
}


def metadata(job: ElasticJob, name: str, role: str) -> Json:
    """Builds a child's metadata, with the owner reference by which Kubernetes deletes it along with the job."""
    owner = {"apiVersion": API_VERSION, "kind": KIND, "name": job.metadata.name, "uid": job.metadata.uid}
    return {
        "name": name,
        "namespace": job.metadata.namespace,
        "labels": job.labels(role),
        "ownerReferences": [owner | {"controller": True, "blockOwnerDeletion": True}],
    }


def keep_out_of_meshes(pod_metadata: Json) -> None:
    """Opts the pod out of each service mesh that its labels and annotations say nothing about.

    A job's pods talk by their addresses, which a mesh may refuse, and its proxy would make a live peer seem lost.
    """
    labels, annotations = pod_metadata["labels"], pod_metadata.setdefault("annotations", {})
    if _ISTIO_INJECTION not in annotations:  # Istio reads this one in either place
        labels.setdefault(_ISTIO_INJECTION, "false")
    labels.setdefault("istio.io/dataplane-mode", "none")
    annotations.setdefault("linkerd.io/inject", "disabled")


def owner_uid(child: Json) -> str | None:
    """Returns the UID of the job that owns this object, or None."""
    owners = child["metadata"].get("ownerReferences", [])
    return next((owner["uid"] for owner in owners if owner.get("controller") and owner["kind"] == KIND), None)


def variables(values: Mapping[str, object]) -> list[Json]:
    """Builds a container's `env` entries from these values, and skips those that are None."""
    return [{"name": name, "value": str(value)} for name, value in values.items() if value is not None]


def variable_from_pod(name: str, field: str) -> Json:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": field}}}


def keep_apart_from(job: ElasticJob, role: str, pod_spec: Json) -> None:
    """Adds a required anti-affinity, which keeps the pod off any machine that has a pod of this job with that role."""
    rules = pod_spec.setdefault("affinity", {}).setdefault("podAntiAffinity", {})
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": job.labels(role)}}
    rules.setdefault("requiredDuringSchedulingIgnoredDuringExecution", []).append(term)


def steer_away_from(nodes: Sequence[str], pod_spec: Json) -> None:
    """Adds a preference for other machines. It is not required, because an avoided machine may be the only one."""
    if nodes:
        rules = pod_spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
        others = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes]
        term = {"weight": 100, "preference": {"matchFields": others}}
        rules.setdefault("preferredDuringSchedulingIgnoredDuringExecution", []).append(term)


def set_env(container: Json, required: list[Json], defaults: list[Json]) -> None:
    """Adds environment variables to a container.

    The user's own variables override `defaults` but not `required`, and come last so that they can refer to ours.
    """
    reserved = {variable["name"] for variable in required}
    own = [variable for variable in container.get("env", []) if variable.get("name") not in reserved]
    overridden = reserved | {variable.get("name") for variable in own}
    container["env"] = [*required, *(v for v in defaults if v["name"] not in overridden), *own]


def mount(pod_spec: Json, volume: Json, path: str) -> None:
    """Mounts a volume in the training container, unless the user has mounted something at that path."""
    mounts = pod_spec["containers"][0].setdefault("volumeMounts", [])
    if all(existing.get("mountPath", "").rstrip("/") != path for existing in mounts):
        mounts.append({"name": volume["name"], "mountPath": path})
        pod_spec.setdefault("volumes", []).append(volume)
