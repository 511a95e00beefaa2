"""Reads a file of manifests as kubectl would."""

import json
import re
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import IO, Any

import click
import yaml

from elasticjob.api.model import Json

MAX_BYTES = 4 * 2**20
VARIABLE = re.compile(r"\$(\{[A-Za-z_][^}\s]*\}|[A-Za-z_]\w*)")
EXPAND_IT = "expand it first, as with envsubst"


class _Loader(yaml.SafeLoader):
    def resolve(self, kind: type[yaml.Node], value: Any, implicit: Any) -> Any:
        """To kubectl, a date is text, and so is `1:4`, which YAML 1.1 takes for 64."""
        tag = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        is_text = tag.endswith((":timestamp", ":value")) or (tag.endswith((":int", ":float")) and ":" in value)
        return "tag:yaml.org,2002:str" if is_text else tag

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Of two equal keys, one would be lost without a word."""
        node, seen = super().compose_mapping_node(anchor), set[Hashable]()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is there twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return node


def read(file: IO[bytes]) -> list[Json]:
    """The file's objects, with Lists flattened. A bad file raises an error that names its line."""
    data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise click.ClickException(f"the file is larger than {MAX_BYTES // 2**20} MiB; split it")
    try:
        return list(_objects(_as_json(_parse(data))))
    except yaml.MarkedYAMLError as error:
        raise click.ClickException(_explain(error, data)) from error
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise click.ClickException(f"the file is not YAML or JSON in UTF-8: {str(error).splitlines()[0]}") from error


def _parse(data: bytes) -> list[Any]:
    with suppress(ValueError):
        return [json.loads(data)]  # it may be indented with tabs, which YAML may not
    return list(yaml.load_all(data, _Loader))


def _as_json(documents: list[Any]) -> Any:
    """A copy in which no two places share one object, as anchors make them do. They can also multiply its size."""
    parts, size = [], 0
    for part in json.JSONEncoder().iterencode(documents):
        parts.append(part)
        if (size := size + len(part)) > 2 * MAX_BYTES:
            raise click.ClickException(f"the file's anchors expand it to more than {2 * MAX_BYTES // 2**20} MiB")
    return json.loads("".join(parts))


def _objects(documents: list[Any]) -> Iterator[Json]:
    for number, document in enumerate(documents, start=1):
        if isinstance(document, list):
            yield from _objects(document)
        elif isinstance(document, dict) and str(document.get("kind")).endswith("List") and "items" in document:
            yield from _objects([document["items"]])
        elif isinstance(document, dict) and isinstance(document.get("kind"), str):
            yield document
        elif document not in (None, {}):
            variable = VARIABLE.search(document) if isinstance(document, str) else None
            why = f"is the unexpanded variable {variable[0]}; {EXPAND_IT}" if variable else "has no kind"
            raise click.ClickException(f"document {number} {why}")


def _explain(error: yaml.MarkedYAMLError, data: bytes) -> str:
    lines = data.decode(errors="replace").splitlines()
    marks = [mark for mark in (error.problem_mark, error.context_mark) if mark and mark.line < len(lines)]
    for mark in marks:
        if variable := VARIABLE.search(lines[mark.line]):
            return f"line {mark.line + 1} has the unexpanded variable {variable[0]}; {EXPAND_IT}"
        if "{{" in lines[mark.line]:
            return f"line {mark.line + 1} is a template; render it first, as with `helm template`"
    return f"line {marks[0].line + 1 if marks else len(lines)} is not valid YAML: {error.problem}"
