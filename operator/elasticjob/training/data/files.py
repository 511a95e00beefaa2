"""Presents a Stream's data as a numbered list of *files*, each readable from its start or a saved position."""

import copy
import hashlib
import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from elasticjob.training.model_state import digests, trees
from elasticjob.training.model_state.parts import is_object

log = logging.getLogger(__name__)


class FileReader:
    """Iterates over the rest of one file. Another reader can resume from its `taken` and `place`."""

    def __init__(self, items: Any, taken: int, place: Any, may_seek: bool) -> None:
        self._stateful = items if may_seek and is_object(items) else None
        self.taken = taken
        self._rest: Iterator[Any]
        if self._stateful is not None and place is not None:
            items.load_state_dict(copy.deepcopy(place))
            self._rest = iter(items)
        elif _has_index(items):
            self._rest = map(items.__getitem__, range(taken, len(items)))
        else:
            self._rest = itertools.islice(items, taken, None)

    @property
    def place(self) -> Any:
        return copy.deepcopy(self._stateful.state_dict()) if self._stateful is not None and self.taken else None

    def __iter__(self) -> "FileReader":
        return self

    def __next__(self) -> Any:
        item = next(self._rest)
        self.taken += 1
        return item


class Files:
    """One interface to three kinds of data: files with a `read` function, a Hugging Face dataset, or any iterable."""

    def __init__(self, data: Any, read: Callable[[Any], Iterable[Any]] | None) -> None:
        self._data, self._read, self._may_seek = data, read, True
        self._start = None  # the initial `state_dict` of an iterable that has one
        self.count = 1
        self.fingerprint = 0  # of the files' bare names, as checkpoints of release 0.1 have it
        self.identity = 0  # a checksum that identifies the data without reading it
        self.varies_by_epoch = False
        if isinstance(data, str | os.PathLike) or not isinstance(data, Iterable):
            raise TypeError(f"A Stream takes a list of files or an iterable, not a {type(data).__name__}.")
        if read:
            self._list_files(list(data))
        elif hasattr(data, "_ex_iterable"):
            self._inspect_hugging_faces()
        elif isinstance(data, Iterator) and not is_object(data):
            raise TypeError("An iterator can be read only once. Give the Stream a function that makes one, as `read`.")
        elif is_object(data):
            self._start = copy.deepcopy(self._data.state_dict())
        elif _has_index(data):
            self.identity = len(self._data)

    def open(self, number: int, epoch: int, taken: int = 0, place: Any = None) -> FileReader:
        items = self._data
        if self._read:
            items = self._read(items[number])
        elif hasattr(items, "_ex_iterable"):
            items = items.shard(self.count, number)
            items.set_epoch(epoch)
        elif place is None:
            place = self._start
        return FileReader(items, taken, place, self._may_seek)

    def first_item(self) -> list[Any]:
        """Returns the first item in a list. A stateful iterable keeps its position, since a lane may be reading it."""
        place = copy.deepcopy(self._data.state_dict()) if self._start is not None else None
        readers = (self.open(number, 0) for number in range(self.count))
        found = list(itertools.islice(itertools.chain.from_iterable(readers), 1))
        if place is not None:
            self._data.load_state_dict(place)
        return found

    def _list_files(self, files: list[Any]) -> None:
        if not files:
            raise ValueError("The Stream's list of files is empty.")
        names = [os.path.basename(file) for file in files if isinstance(file, str | os.PathLike)]  # noqa: PTH119
        self._data, self.count = files, len(files)
        self.fingerprint = int(hashlib.sha256(repr(names).encode()).hexdigest()[:8], 16)
        self.identity = _checksum_of_paths(files)

    def _inspect_hugging_faces(self) -> None:
        if self._data._distributed:
            raise ValueError("The Stream shards the dataset by itself. Remove split_dataset_by_node().")
        found = list(_stages(self._data._ex_iterable))
        stages = {type(stage).__name__ for stage in found}
        # Each list among a builder's arguments has one entry for each shard.
        lists = [own for stage in found for own in getattr(stage, "kwargs", {}).values() if isinstance(own, list)]
        names = dict.fromkeys(map(str, trees.leaves(lists, str).values()))
        self.identity, self.varies_by_epoch = _checksum_of_paths(list(names)), True
        # In a shard, skip() and take() would choose other samples than in the whole.
        self.count = 1 if stages & {"SkipExamplesIterable", "TakeExamplesIterable"} else self._data.num_shards
        if "BufferShuffledExamplesIterable" in stages:
            self._may_seek = False
            log.warning(
                "The dataset's state_dict leaves its shuffle buffer out, so each change will read its open files "
                "again. Give the Stream shuffle=N in place of dataset.shuffle()."
            )


def _has_index(items: Any) -> bool:
    return isinstance(items, Sequence) or (hasattr(items, "shape") and hasattr(items, "__getitem__"))


def _checksum_of_paths(files: list[Any]) -> int:
    """Returns a checksum of the files without the folder that they all are in, which nodes may mount anywhere."""
    kinds: Any = (str, os.PathLike)
    paths = [str(os.fspath(path)).split("/") for path in trees.leaves(files, kinds).values()]
    levels = zip(*(parts[:-1] for parts in paths if len(parts) > 1), strict=False)
    depth = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))

    def relative(_: trees.Path, path: Any) -> list[str]:
        *folders, name = str(os.fspath(path)).split("/")
        return [*folders[depth:], name]

    return digests.of_data(trees.replace(files, kinds, relative))


def _stages(stage: Any) -> Iterator[Any]:
    yield stage
    for inner in [*getattr(stage, "ex_iterables", ()), getattr(stage, "ex_iterable", None)]:
        if inner is not None:
            yield from _stages(inner)
