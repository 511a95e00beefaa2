"""What all of a job's children have in common."""

from collections.abc import Mapping, Sequence

from elasticjob.api.job import API_VERSION, KIND, ElasticJob
from elasticjob.api.model import Json
from elasticjob.protocol import authentication

TLS_PATH = authentication.TLS_PATH
ISTIO_INJECTION = "sidecar.istio.io/inject"
SAFE_TO_EVICT = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"}  # or the pod would keep its machine alive

# It names no user, because OpenShift assigns one and refuses any other.
RESTRICTED_CONTAINER: Json = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,
    "runAsNonRoot": True,
    "seccompProfile": {"type": "RuntimeDefault"},
}


def metadata(job: ElasticJob, name: str, role: str) -> Json:
    """A child's metadata, with the owner reference by which Kubernetes deletes it along with the job."""
    owner = {"apiVersion": API_VERSION, "kind": KIND, "name": job.metadata.name, "uid": job.metadata.uid}
    return {
        "name": name,
        "namespace": job.metadata.namespace,
        "labels": job.labels(role),
        "ownerReferences": [owner | {"controller": True}],
    }


def owner_uid(child: Json) -> str | None:
    """The UID of the job that owns this object, if one does."""
    owners = child["metadata"].get("ownerReferences", [])
    return next((owner["uid"] for owner in owners if owner.get("controller") and owner["kind"] == KIND), None)


def variables(values: Mapping[str, object]) -> list[Json]:
    """A container's `env` entries for these values, without those that are None."""
    return [{"name": name, "value": str(value)} for name, value in values.items() if value is not None]


def variable_from_pod(name: str, field: str) -> Json:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": field}}}


def keep_apart_from(job: ElasticJob, role: str, pod_spec: Json) -> None:
    """Forbids the pod any machine that has one of the job's pods with that role."""
    rules = pod_spec.setdefault("affinity", {}).setdefault("podAntiAffinity", {})
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": job.labels(role)}}
    rules.setdefault("requiredDuringSchedulingIgnoredDuringExecution", []).append(term)


def steer_away_from(nodes: Sequence[str], pod_spec: Json) -> None:
    """Has the pod prefer other machines. It is no ban, because one that went silent may be all there is."""
    if nodes:
        rules = pod_spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
        others = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes]
        term = {"weight": 100, "preference": {"matchFields": others}}
        rules.setdefault("preferredDuringSchedulingIgnoredDuringExecution", []).append(term)


def set_env(container: Json, required: list[Json], defaults: list[Json]) -> None:
    """Adds variables to a container. The user's override only the defaults, and come last so they can refer to ours."""
    reserved = {variable["name"] for variable in required}
    own = [variable for variable in container.get("env", []) if variable.get("name") not in reserved]
    overridden = reserved | {variable.get("name") for variable in own}
    container["env"] = [*required, *(v for v in defaults if v["name"] not in overridden), *own]


def mount(pod_spec: Json, volume: Json, path: str) -> None:
    """Mount a volume in the trainer, unless the user has put something there."""
    mounts = pod_spec["containers"][0].setdefault("volumeMounts", [])
    if all(existing.get("mountPath", "").rstrip("/") != path for existing in mounts):
        mounts.append({"name": volume["name"], "mountPath": path})
        pod_spec.setdefault("volumes", []).append(volume)
