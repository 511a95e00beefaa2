"""The CustomResourceDefinition."""

import ast
import inspect
from collections.abc import Iterator
from itertools import pairwise
from types import ModuleType

from pydantic.alias_generators import to_camel

from elasticjob.api import job, validation
from elasticjob.api.model import Json, Model
from elasticjob.api.spec import Spec
from elasticjob.api.status import UNSEEN, Status
from hack.generate import pod_template

_COLUMNS = [
    ("State", "string", ".status.state"),
    ("Nodes", "integer", ".status.nodes"),
    ("Min", "integer", ".spec.minNodes"),
    ("Max", "integer", ".spec.maxNodes"),
    ("Round", "integer", ".status.round"),
    ("Failures", "integer", ".status.failures"),
    ("Evictions", "integer", ".status.evictions"),
    ("Age", "date", ".metadata.creationTimestamp"),
]
_WIDE_COLUMNS = [("Message", "string", '.status.conditions[?(@.type=="Running")].message')]
_KEPT = ["type", "format", "description", "enum", "minimum", "maximum", "minItems", "maxItems", "required"]
_KEPT += ["maxLength", "pattern"]


def definition() -> Json:
    columns: list[Json] = [
        {"name": name, "type": kind, "jsonPath": path} for name, kind, path in _COLUMNS + _WIDE_COLUMNS
    ]
    for column in columns[len(_COLUMNS) :]:
        column["priority"] = 1
    version = {
        "name": job.VERSION,
        "served": True,
        "storage": True,
        "additionalPrinterColumns": columns,
        "subresources": {
            "status": {},
            "scale": {
                "specReplicasPath": ".spec.replicas",
                "statusReplicasPath": ".status.replicas",
                "labelSelectorPath": ".status.selector",
            },
        },
        "schema": {"openAPIV3Schema": _job_schema()},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{job.PLURAL}.{job.GROUP}"},
        "spec": {
            "group": job.GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": job.KIND,
                "plural": job.PLURAL,
                "singular": job.KIND.lower(),
                "shortNames": ["ej"],
            },
            "versions": [version],
        },
    }


def _job_schema() -> Json:
    spec, status = _schema_of(Spec, defaults=True), _schema_of(Status, defaults=False)
    template = spec["properties"]["template"]
    template |= pod_template.schema()
    spec |= {"description": "The job that is wanted.", "x-kubernetes-validations": validation.SPEC_RULES}
    status |= {"description": "The job as the operator last saw it.", "default": UNSEEN}
    status["properties"]["conditions"] |= {
        "x-kubernetes-list-type": "map",
        "x-kubernetes-list-map-keys": ["type"],
    }
    return {
        "type": "object",
        "description": "A PyTorch job that trains on as many nodes as it can get, between a minimum and a maximum.",
        "required": ["spec"],
        "x-kubernetes-validations": validation.JOB_RULES,
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": spec,
            "status": status,
        },
    }


def _schema_of(model: type[Model], defaults: bool) -> Json:
    """pydantic's JSON Schema as a structural one: no references, no nulls, no keywords that Kubernetes lacks."""
    root = model.model_json_schema()
    for definition in (root, *root["$defs"].values()):
        for name, text in _field_docstrings(inspect.getmodule(model), definition["title"]):
            definition["properties"][to_camel(name)]["description"] = text

    def structural(node: Json) -> Json:
        if "anyOf" in node:  # only ever an optional value
            node = node["anyOf"][0] | {key: value for key, value in node.items() if key != "anyOf"}
        if "$ref" in node:
            node = root["$defs"][node["$ref"].rpartition("/")[2]] | node
        result = {key: node[key] for key in _KEPT if key in node}
        if "description" in result:
            result["description"] = " ".join(result["description"].split())
        if defaults and node.get("default") is not None:
            result["default"] = node["default"]
        if "items" in node:
            result["items"] = structural(node["items"])
        if "properties" in node:
            result["properties"] = {name: structural(child) for name, child in node["properties"].items()}
            if defaults and "required" not in node:
                result["default"] = {}  # so that its fields' defaults apply when it is left out
        return result

    return structural(root)


def _field_docstrings(module: ModuleType | None, class_name: str) -> Iterator[tuple[str, str]]:
    """pydantic can read these too, but it would do so at every start of the plugin."""
    assert module is not None
    for pair in pairwise(ast.parse(inspect.getsource(getattr(module, class_name))).body[0].body):  # type: ignore[attr-defined]
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                yield name, text
