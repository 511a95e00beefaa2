"""Reads a file of manifests as kubectl would."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

import click
import yaml

from elasticjob.api.model import Json
from elasticjob.cli.convert import values

MAX_BYTES = 4 * 2**20
VARIABLE = re.compile(r"\$(\{[A-Za-z_][^{}\s]*\}|[A-Za-z_]\w*)")
EXPAND_IT = "expand it first, as with envsubst"

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # libyaml, of which kubectl's parser is a port
_PASTED = {
    r"^\s*```": "is a Markdown fence; remove it",
    r"^\s*//": "is a // comment, which neither JSON nor YAML has; remove it",
    r"^ *\t": "is indented with a tab; use spaces",
    r"(^|[:-]) *\xa0": "has a no-break space; use a plain one",
}


def read(file: IO[bytes]) -> list[Json]:
    """Returns the file's objects, with Lists flattened. A bad file raises an error that names its line."""
    data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise click.ClickException(f"the file is larger than {MAX_BYTES // 2**20} MiB; split it")
    builder = values.ValueBuilder()
    try:
        return list(_objects([builder.build(node) for node in _parse(data)]))
    except yaml.MarkedYAMLError as error:
        raise click.ClickException(_explain(error, data)) from error
    except RecursionError as error:  # from the JSON parser
        raise click.ClickException(values.TOO_DEEP) from error
    except (yaml.YAMLError, UnicodeError) as error:
        raise click.ClickException(f"the file is not YAML or JSON in UTF-8: {str(error).splitlines()[0]}") from error


def _parse(data: bytes) -> list[Any]:
    with suppress(json.JSONDecodeError):
        return [values.nodes_of_json(data)]  # it may be indented with tabs, which YAML may not
    _check_size(data)
    return list(yaml.compose_all(data, _LOADER))


def _check_size(data: bytes) -> None:
    """Raises if the YAML is too deep or too large, before libyaml's recursive composer can overflow the stack."""
    depth = count = 0
    for event in yaml.parse(data, _LOADER):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        count += isinstance(event, yaml.NodeEvent)
        if depth > values.MAX_DEPTH:
            assert event.start_mark
            raise click.ClickException(f"{values.TOO_DEEP}, at line {event.start_mark.line + 1}")
        if count > values.MAX_VALUES:
            raise click.ClickException(values.TOO_MANY)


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
    lines = data.decode(json.detect_encoding(data), errors="replace").splitlines()
    marks = [mark for mark in (error.problem_mark, error.context_mark) if mark and mark.line < len(lines)]
    for mark in marks:
        if variable := VARIABLE.search(lines[mark.line]):
            return f"line {mark.line + 1} has the unexpanded variable {variable[0]}; {EXPAND_IT}"
        if "{{" in lines[mark.line]:
            return f"line {mark.line + 1} is a template; render it first, as with `helm template`"
    # The parser may notice these only on the next line.
    for number in (line for mark in marks for line in (mark.line, mark.line - 1) if line >= 0):
        for pattern, what in _PASTED.items():
            if re.search(pattern, lines[number]):
                return f"line {number + 1} {what}"
    return f"line {marks[0].line + 1 if marks else len(lines)} is not valid YAML: {error.problem}"
