"""Gives each virtual rank its own copy of the small attributes and buffers that a loss depends on, like a running mean.

The job's first step, at the full size, shows which values the passes change. They are tracked in each rank's entry.
After the second step only those remain that the checks have found the loss to need, so other scripts pay nothing.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks.script_state.values import BUFFER, Name, Values, differences

WAY_OUT = "Change it only in the training step"
_VALUES, _NEEDED = "values", "needed values"  # in an entry

_Entry = dict[str, Any]  # a virtual rank's
_Texts = dict[Name, str]  # as JSON


class RankValues:
    """Swaps the tracked values in and out. Between passes, the script has those of the process's first rank."""

    def __init__(self, values: Values | None = None) -> None:
        """`values` is None until the script's state is known."""
        self._values = values
        self.local: list[_Entry] = [{}]  # of this process's ranks
        self.needed: set[Name] = set()  # by the loss
        self.differing: set[Name] = set()  # between the ranks, as the round began

    def take_over(self, local: list[_Entry], entries: Collection[_Entry]) -> None:
        """Gives the script the first local rank's values in place of another's, which the job's state has brought."""
        self.local = local
        self.needed = {(key, name) for entry in entries for key, name in entry.get(_NEEDED, ())}
        known = {item for entry in entries for item in _texts(entry).items()}
        self.differing = {name for name, count in Counter(name for name, _ in known).items() if count > 1}
        self._drop({name for name, _ in known if (name, self._read(name)) not in known})  # a hook has changed it since
        self.write(self.local[0])

    @property
    def tracked(self) -> set[Name]:
        """The values that every local rank has its own of."""
        return set[Name].intersection(*({*_texts(entry)} for entry in self.local))

    def require(self, names: Iterable[Name]) -> None:
        """Keeps tracking those for good."""
        self.needed.update(names)

    def settle(self) -> None:
        """Stops tracking what the loss does not need."""
        for entry in self.local:
            if texts := _texts(entry):
                _put(entry, {name: text for name, text in texts.items() if name in self.needed})
                entry[_NEEDED] = sorted(map(list, _texts(entry)))

    def find_changed(self) -> str | None:
        """Returns the label of a needed value that has changed outside a rank's own work, or None."""
        texts = _texts(self.local[0])
        return next((self._label(name) for name in sorted(self.needed) if self._read(name) != texts.get(name)), None)

    def drop_changed(self) -> None:
        """Stops tracking what a hook has changed. It ran once, and nothing says what it would do to other ranks."""
        self._drop({name for name, text in _texts(self.local[0]).items() if self._read(name) != text})

    @contextmanager
    def as_first(self, is_first_pass: bool = False) -> Iterator[None]:
        """Has the block work on the first rank's values. `is_first_pass` is for the job's, at the full size."""
        entry, values = self.local[0], self._values
        self.drop_changed()
        before = values.summary() if values and is_first_pass else None
        yield
        if values and before is not None:
            self._record(entry, sorted(differences(before, values.summary())))
        else:
            self.record(entry)

    def write(self, entry: _Entry) -> None:
        """Gives the script that rank's values."""
        texts = _texts(entry)
        self._refuse_any(self.needed - texts.keys())
        for name, text in texts.items():
            if self._values and self._read(name) != text:
                self._values.write(name, text)

    def record(self, entry: _Entry) -> None:
        """Takes the script's values as that rank's."""
        self._record(entry, _texts(entry))

    def share_buffers(self) -> None:
        """Gives all local ranks the script's buffers, which DDP has just broadcast."""
        for entry in self.local:
            if texts := _texts(entry):
                _put(entry, {n: (self._read(n) or text) if n[0] == BUFFER else text for n, text in texts.items()})

    def _record(self, entry: _Entry, names: Collection[Name]) -> None:
        texts = {name: text for name in names if (text := self._read(name))}
        self._refuse_any(self.needed.intersection(names) - texts.keys())
        _put(entry, texts)

    def _drop(self, names: set[Name]) -> None:
        self._refuse_any(names & self.needed)
        for entry in self.local if names else ():
            _put(entry, {name: text for name, text in _texts(entry).items() if name not in names})

    def _refuse_any(self, names: Collection[Name]) -> None:
        if names:
            cause = f"The loss needs each rank's own {self._label(min(names))}. It has grown, or a hook has changed it"
            raise UnsupportedScript(cause, f"{WAY_OUT}, and keep it small")

    def _read(self, name: Name) -> str | None:
        return self._values.read(name) if self._values else None

    def _label(self, name: Name) -> str:
        return self._values.label(name) if self._values else name[1]


def part_of(entry: _Entry) -> _Entry:
    """Returns the part of an entry that has the rank's values."""
    return {key: entry[key] for key in (_VALUES, _NEEDED) if key in entry}


def _texts(entry: _Entry) -> _Texts:
    return {(key, name): text for key, name, text in entry.get(_VALUES, ())}


def _put(entry: _Entry, texts: _Texts) -> None:
    if texts or _VALUES in entry:
        entry[_VALUES] = [[*name, text] for name, text in texts.items()]
