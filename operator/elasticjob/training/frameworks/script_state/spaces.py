"""Lets a closure's variables and a class's attributes be read and written as an object's are."""

from collections.abc import Iterator, MutableMapping
from types import CellType
from typing import Any


class Cells(MutableMapping[str, Any]):
    """The variables that a class's methods share with the function that has defined the class."""

    def __init__(self, cells: dict[str, CellType]) -> None:
        self._cells = cells

    def __getitem__(self, name: str) -> Any:
        try:
            return self._cells[name].cell_contents
        except ValueError:  # it is yet to be assigned
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        self._cells[name].cell_contents = value

    def __delitem__(self, name: str) -> None:
        del self._cells[name].cell_contents

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._cells if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class ClassAttributes(MutableMapping[str, Any]):
    """The attributes of a class itself, without its methods."""

    def __init__(self, kind: type) -> None:
        self._kind = kind
        self._methods = {name for name, value in vars(kind).items() if name[0] == "_" or hasattr(value, "__get__")}

    def __getitem__(self, name: str) -> Any:
        return vars(self._kind)[name]

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._kind, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self._kind, name)

    def __iter__(self) -> Iterator[str]:
        return (name for name in vars(self._kind) if name not in self._methods and name[0] != "_")

    def __len__(self) -> int:
        return sum(1 for _ in self)
