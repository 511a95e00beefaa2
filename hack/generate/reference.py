"""The API reference, written from the CRD so that the two can't differ."""

import json
from collections.abc import Iterator

from elasticjob.api.job import API_VERSION, JOB_NAME_LABEL, KIND, ROLE_LABEL
from elasticjob.api.model import Json


def page(definition: Json) -> str:
    schema = definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    spec, status = schema["properties"]["spec"], schema["properties"]["status"]
    rules = [*schema["x-kubernetes-validations"], *spec["x-kubernetes-validations"]]
    lines = [
        "# API reference",
        "",
        f"`apiVersion: {API_VERSION}`, `kind: {KIND}`, short name `ej`. {schema['description']}",
        "",
        f"A job's pods have the labels `{JOB_NAME_LABEL}` and `{ROLE_LABEL}` (`worker` or `rendezvous`).",
        "[Concepts](concepts.md) defines the terms, and [Troubleshooting](troubleshooting.md) explains the conditions.",
        "",
        "## spec",
        "",
        "| Field | Type | Default | Meaning |",
        "|---|---|---|---|",
        *(
            f"| `{name}` | {_type(field)} | {_default(field, required)} | {field['description']} |"
            for name, field, required in _fields(spec)
        ),
        "",
        "The API server also enforces these rules:",
        "",
        *(f"- {rule['message']}." for rule in rules),
        "",
        "## status",
        "",
        "| Field | Type | Meaning |",
        "|---|---|---|",
        *(f"| `{name}` | {_type(field)} | {field['description']} |" for name, field, _ in _fields(status)),
    ]
    return "\n".join(lines) + "\n"


def _fields(schema: Json, prefix: str = "") -> Iterator[tuple[str, Json, bool]]:
    for name, field in schema.get("properties", {}).items():
        yield prefix + name, field, name in schema.get("required", ())
        if "items" in field:
            yield from _fields(field["items"], f"{prefix}{name}[].")
        elif name != "template":
            yield from _fields(field, f"{prefix}{name}.")


def _type(field: Json) -> str:
    if "enum" in field:
        return ", ".join(f"`{value}`" for value in field["enum"])
    if "maximum" in field:
        return f"integer, {field['minimum']} to {field['maximum']:,}"
    return "time" if field.get("format") == "date-time" else str(field["type"])


def _default(field: Json, required: bool) -> str:
    if required:
        return "required"
    return "" if field.get("default") in (None, {}) else f"`{json.dumps(field['default']).strip(chr(34))}`"
