"""The schema of a pod template, so that a misspelt field in one is refused at apply.

It comes from the Kubernetes client's models. Their descriptions are left out: with them, the CRD would be
too large for `kubectl apply`.
"""

import re

from kubernetes.client import models

from elasticjob.api.model import Json

_ANYTHING = {"x-kubernetes-preserve-unknown-fields": True}
_SCALARS: dict[str, Json] = {
    "str": {"type": "string"},
    "datetime": {"type": "string"},
    "int": {"type": "integer"},
    "bool": {"type": "boolean"},
    "object": _ANYTHING,
}
# The client calls these strings, but manifests also have `nvidia.com/gpu: 1` and `cpu: 0.5`.
_QUANTITIES = {"limits", "requests", "overhead", "sizeLimit", "divisor"}
# Only Kubernetes 1.35 has this field, so the client has no model for it.
_WORKLOAD_REF = {
    "type": "object",
    "properties": {name: {"type": "string"} for name in ("name", "podGroup", "podGroupReplicaKey")},
}


def schema() -> Json:
    template: Json = _schema_of("V1PodTemplateSpec") | {"required": ["spec"]}
    spec = template["properties"]["spec"]
    spec["required"] = ["containers"]
    spec["properties"]["workloadRef"] = _WORKLOAD_REF
    containers = spec["properties"]["containers"]
    containers["minItems"] = 1
    containers["items"]["required"] = ["name", "image"]
    return template


def _schema_of(type_name: str, quantity: bool = False) -> Json:
    if match := re.fullmatch(r"List\[(.+)]", type_name):
        return {"type": "array", "items": _schema_of(match[1])}
    if match := re.fullmatch(r"Dict\[str, (.+)]", type_name):
        return {"type": "object", "additionalProperties": _schema_of(match[1], quantity)}
    if type_name in _SCALARS:
        return dict(_ANYTHING if quantity else _SCALARS[type_name])
    model = getattr(models, type_name)
    properties = {
        name: _schema_of(model.openapi_types[attribute], name in _QUANTITIES)
        for attribute, name in model.attribute_map.items()
        if name not in ("ephemeralContainers", "managedFields")  # neither can be set on a new pod
    }
    return {"type": "object", "properties": properties}
