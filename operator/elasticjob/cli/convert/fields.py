"""Reads the fields of an old manifest, so that none is lost without a warning."""

import copy
from collections.abc import Iterator
from typing import Any, TypeVar

import click

from elasticjob.api.command import is_count
from elasticjob.api.model import Json

_LONGEST_NAME = 317  # of a label; messages cut off what is longer

_T = TypeVar("_T")
_KINDS = {int: "a whole number", str: "text", bool: "true or false", list: "a list", dict: "a mapping"}


class Fields:
    """Wraps a mapping in a manifest, and tracks its path and which of its fields have not been translated yet."""

    def __init__(self, values: Json, job: str, warnings: list[str], path: str = "") -> None:
        self.values = {name: value for name, value in values.items() if value is not None}
        self._job, self._warnings, self._path = job[:_LONGEST_NAME], warnings, path
        self._sections: list[Fields] = []

    def peek(self, name: str, kind: type[_T]) -> _T | None:
        """Returns the field's value, or None if it is unset. A value of another type is an error."""
        value = self.values.get(name)
        if kind is int and isinstance(value, str) and is_count(value):  # as a template leaves it
            value = int(value)
        if kind is int and isinstance(value, float) and value.is_integer():  # kubectl takes 2.0 too
            value = int(value)
        if value is not None and type(value) is not kind:
            raise self.error(name, f"must be {_KINDS[kind]}, not {value!r:.60}")
        return value

    def take(self, name: str, kind: type[_T]) -> _T | None:
        """Returns the field's value like `peek`, and marks the field as translated."""
        value = self.peek(name, kind)
        self.values.pop(name, None)
        return value

    def words(self, name: str) -> list[str]:
        """Returns a field that must be a list of strings, or [] if it is unset."""
        items: list[Any] = self.peek(name, list) or []
        for index, item in enumerate(items):
            if not isinstance(item, str):
                raise self.error(f"{name}[{index}]", f"must be text, not {item!r:.60}; put it in quotes")
        return items

    def section(self, name: str) -> "Fields":
        """Takes a nested mapping. `drop_the_rest` warns of the fields that are left in it."""
        self._sections.append(self._at(name, self.take(name, dict)))
        return self._sections[-1]

    def sections(self, name: str) -> list["Fields"]:
        """Takes a list of mappings, each like `section`."""
        parts = self.each(name)
        self.values.pop(name, None)
        self._sections += parts
        return parts

    def related(self, path: str, values: Json) -> "Fields":
        """Wraps a mapping from elsewhere. Its messages name this job, and put `path` before a field's name."""
        return Fields(values, self._job, self._warnings, path)

    def copy(self) -> "Fields":
        return Fields(copy.deepcopy(self.values), self._job, self._warnings, self._path)

    def inside(self, name: str) -> "Fields":
        """Returns a nested mapping that stays in the manifest, along with any changes made to its `values`."""
        part = self._at(name, self.peek(name, dict))
        self.values[name] = part.values
        return part

    def each(self, name: str) -> list["Fields"]:
        """Returns a list of mappings that stay in the manifest, like `inside`."""
        items: list[Any] = self.peek(name, list) or []
        if not all(isinstance(item, dict) for item in items):
            raise self.error(name, "must be a list of mappings")
        parts = [self._at(f"{name}[{index}]", item) for index, item in enumerate(items)]
        items[:] = [part.values for part in parts]
        return parts

    def drop(self, name: str, why: str) -> None:
        """Removes a field, with a warning if it was set."""
        if name in self.values:
            del self.values[name]
            self.warn(name, f"is dropped: {why}")

    def drop_the_rest(self) -> None:
        for name in list(self.values):
            self.drop(name, "an ElasticJob has nothing like it")
        for section in self._sections:
            section.drop_the_rest()

    def refuse_the_rest(self) -> None:
        """Raises if a field is left, for a mapping in which any could decide the training."""
        if self.values:
            raise self.error(next(iter(self.values)), "is unknown, and without it the job might train in another way")

    def texts(self) -> Iterator[tuple[str, str]]:
        """Yields every string in the mapping, at any depth, with its path."""

        def walk(path: str, value: object) -> Iterator[tuple[str, str]]:
            if isinstance(value, str):
                yield path.lstrip("."), value
            elif isinstance(value, dict):
                for name, child in value.items():
                    yield from walk(f"{path}.{name:.{_LONGEST_NAME}}", child)
            elif isinstance(value, list):
                for index, child in enumerate(value):
                    yield from walk(f"{path}[{index}]", child)

        return walk("", self.values)

    def warn(self, name: str, what: str) -> None:
        self._warnings.append(f"{self._job}: {self._path}{name} {what}")

    def error(self, name: str, what: str) -> click.ClickException:
        return click.ClickException(f"{self._job}: {self._path}{name} {what}")

    def _at(self, name: str, values: Json | None) -> "Fields":
        return Fields(values or {}, self._job, self._warnings, f"{self._path}{name}.")
