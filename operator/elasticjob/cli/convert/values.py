"""Turns a manifest's parsed nodes into JSON values, within limits, and keeps text as it was typed."""

import json
from typing import Any

import click
import yaml

from elasticjob.api.model import Json

MAX_DEPTH = 100
MAX_VALUES = 400_000
MAX_CHARACTERS = 8 * 2**20
TOO_DEEP = f"the file is nested more than {MAX_DEPTH} deep"
TOO_MANY = f"the file has more than {MAX_VALUES:,} values; split it"

_TAG = "tag:yaml.org,2002:"
_TEXT_TAGS = ("str", "timestamp", "value", "merge")  # to kubectl, a date is text
_TYPED_TAGS = ("int", "float", "bool", "null")
_LONGEST_NUMBER = 64

_Path = tuple[str | int, ...]


def nodes_of_json(data: bytes) -> Any:
    """Parses JSON for a `ValueBuilder`. Numbers keep their spelling, and a key that is there twice is kept twice."""
    return json.loads(
        data,
        parse_int=lambda text: yaml.ScalarNode(f"{_TAG}int", text),
        parse_float=lambda text: yaml.ScalarNode(f"{_TAG}float", text),
        parse_constant=str,
        object_pairs_hook=lambda pairs: yaml.MappingNode(f"{_TAG}map", pairs),
    )


class ValueBuilder:
    """Builds the values of one file. Each use of an anchor gets its own copy, and counts against the limits."""

    def __init__(self) -> None:
        self._scalars = yaml.constructor.SafeConstructor()
        self._values = self._characters = 0
        self._open: set[int] = set()  # the ids of the lists and mappings that enclose the current node

    def build(self, node: Any, path: _Path = ()) -> Any:
        node = _as_node(node)
        self._count(node)
        if isinstance(node, yaml.ScalarNode):
            return self._scalar(node, path)
        if id(node) in self._open:
            raise _error(node, "Circular reference to an anchor")
        if len(self._open) >= MAX_DEPTH:
            raise click.ClickException(TOO_DEEP)
        self._open.add(id(node))
        try:
            if isinstance(node, yaml.MappingNode):
                return self._mapping(node, path)
            return [self.build(item, (*path, index)) for index, item in enumerate(node.value)]
        finally:
            self._open.remove(id(node))

    def _count(self, node: yaml.Node) -> None:
        self._values += 1
        self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if self._values > MAX_VALUES:
            raise click.ClickException(TOO_MANY)
        if self._characters > MAX_CHARACTERS:
            raise click.ClickException(f"the file's anchors expand it to more than {MAX_CHARACTERS // 2**20} MiB")

    def _mapping(self, node: yaml.MappingNode, path: _Path) -> Json:
        merged, own = Json(), Json()
        for written_key, value in node.value:
            self._count(key := _as_node(written_key))
            if not isinstance(key, yaml.ScalarNode):
                raise _error(key, "a key must be text")
            if key.tag == f"{_TAG}merge":
                for source in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(source, yaml.MappingNode):
                        raise _error(key, "only mappings can be merged")
                    merged |= self.build(source, path)
            elif key.value in own:  # one of the two would be lost without a word
                raise _error(key, f"{key.value:.100} is there twice")
            else:
                own[key.value] = self.build(value, (*path, key.value))
        return merged | own

    def _scalar(self, node: yaml.ScalarNode, path: _Path) -> Any:
        kind, text = node.tag.removeprefix(_TAG), node.value
        if kind not in (*_TEXT_TAGS, *_TYPED_TAGS):
            raise _error(node, f"the tag {node.tag} is not supported")
        if kind == "null" and not (path and isinstance(path[-1], int)):
            return None  # the field is not set
        # YAML 1.1 takes `1:4` for 64, and kubectl does not.
        if kind in _TEXT_TAGS or _holds_text(path) or ":" in text or len(text) > _LONGEST_NUMBER:
            return text
        try:
            return self._scalars.construct_object(node)
        except (ValueError, LookupError) as error:
            raise _error(node, f"{text!r} is no {kind}") from error


def _holds_text(path: _Path) -> bool:
    """Whether Kubernetes expects a string there, so that an unquoted `010`, `1.10` or `no` is not 8, 1.1 or false."""
    match path:
        case (
            [*_, "command" | "args", int()]
            | [*_, "env" | "tolerations" | "httpHeaders", int(), "name" | "key" | "value"]
            | [*_, "matchExpressions", int(), "values", int()]
            | [*_, "labels" | "annotations" | "nodeSelector" | "matchLabels", str()]
            | [*_, "name" | "namespace" | "generateName" | "image" | "workingDir" | "subPath" | "claimName"]
            | [*_, "configMapKeyRef" | "secretKeyRef", "key"]
            | ["data" | "stringData", str()]
            | ["items", int(), "data" | "stringData", str()]
        ):
            return True
    return False


def _as_node(parsed: Any) -> yaml.Node:
    """Wraps the kinds of value that the JSON parser has no hook for."""
    match parsed:
        case yaml.Node():
            return parsed
        case list():
            return yaml.SequenceNode(f"{_TAG}seq", parsed)
        case str():
            return yaml.ScalarNode(f"{_TAG}str", parsed)
    return yaml.ScalarNode(f"{_TAG}{'null' if parsed is None else 'bool'}", json.dumps(parsed))


def _error(node: yaml.Node, problem: str) -> Exception:
    if node.start_mark:
        return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
    return click.ClickException(problem)
