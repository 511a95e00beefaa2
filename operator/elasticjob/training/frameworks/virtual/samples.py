"""Takes a checksum of a few of a dataset's samples, by which processes find out whether they have loaded the same.

A process reads for other ranks from its own dataset. That is wrong if the script has cut the dataset by its rank.
"""

import functools
import operator
import os
import stat
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from elasticjob.training.compat import functions
from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks.patches import package_of
from elasticjob.training.frameworks.script_state import data_variables
from elasticjob.training.frameworks.virtual import dataset_lists, rng
from elasticjob.training.frameworks.virtual.readers import AT_ITER, EPOCH, for_rank
from elasticjob.training.frameworks.virtual.streams import Stream
from elasticjob.training.model_state import digests, generators

Checksums = dict[str, int]  # by their kind and their loader's name

READ = "samples"  # the kind that is taken of the samples themselves
_COUNT = 5
_SECONDS_IN_ISOLATION = 20  # a dataset may wait for a thread, which a fork lacks


def of_dataset(loader: Any, isolated: bool = False) -> int | None:
    """Returns a checksum of some samples, or None if they can't be read by number or vary by chance.

    A loader with workers reads them in one, since a dataset may open its files only once it has been forked.
    `isolated` is for a dataset that reading may change: a fork reads it, with its own open files and no sockets.
    Otherwise this raises `UnsupportedScript` if the samples can't be read safely, since the ranks' may then differ.
    """
    with generators.kept(), suppress(Exception):  # its sampler may give other keys than numbers
        if isinstance(loader.dataset, IterableDataset):
            return None
        if _reaches_other_processes(loader.dataset):
            if isolated:
                return None
            raise UnsupportedScript("A dataset uses shared memory or another process", "Keep its data in the dataset")
        if not (loader.num_workers or isolated):
            return _checksum(loader.dataset)
        init = for_rank(loader.worker_init_fn, 0) if loader.num_workers else None
        checksums: Iterable[Any] = DataLoader(
            loader.dataset,
            batch_sampler=[[0]],
            num_workers=1,
            collate_fn=functools.partial(_checksum_in_worker, bool(loader.num_workers)),
            generator=torch.Generator(),  # so that the worker has the same seed in any start
            worker_init_fn=functools.partial(_isolate, init) if isolated else init,
            multiprocessing_context="fork" if isolated else loader.multiprocessing_context,
            timeout=_SECONDS_IN_ISOLATION * isolated,
        )
        for checksum in checksums:
            return cast(int | None, checksum)
    return None


def of_held(loaders: Mapping[Any, Any]) -> Checksums:
    """Returns the checksums of a held job's loaders, by name. One whose samples can't be read has that of its lists."""
    found = {}
    for name, loader in loaders.items():
        found[f"samplers {name}"] = dataset_lists.of_samplers(loader)
        if (checksum := of_dataset(loader, isolated=True)) is not None:
            found[f"{READ} {name}"] = checksum
        else:
            found[f"lists {name}"] = dataset_lists.checksum(getattr(loader, "dataset", loader))
    return found


def differ(own: Checksums, other: Checksums) -> bool:
    """Whether two checksums of the same kind and loader differ."""
    return any(own[name] != other[name] for name in own.keys() & other.keys())


def of_stream(loader: Any, rank: int, size: int) -> int:
    """Returns a checksum of that rank's first batch. The workers' seeds are the same for any rank."""
    alike, init = object.__new__(type(loader)), for_rank(loader.worker_init_fn, 0)
    vars(alike).update(vars(loader), worker_init_fn=init and functools.partial(_call, init), generator=None)
    with generators.kept():
        generators.seed()
        return digests.of_data(Stream(alike, rank, size, {EPOCH: 0, AT_ITER: rng.read()}).first())


def of_evaluations(loaders: Iterable[Any], size: int) -> int:
    """Returns a checksum of the lengths and of some samples of those loaders' datasets, as rank 0 reads them."""

    def summary(loader: Any) -> Any:
        if not isinstance(loader.dataset, IterableDataset):
            return operator.length_hint(loader.dataset), of_dataset(loader)
        with suppress(UnsupportedScript):  # it draws, which an evaluation may
            return first if (first := of_stream(loader, 0, size)) == of_stream(loader, 0, size) else None
        return None

    return digests.of_data([summary(loader) for loader in loaders if isinstance(loader, DataLoader)])


def _call(init: Any, worker: int) -> None:
    """Hides a `worker_init_fn` from `for_rank`."""
    init(worker)


def _isolate(init: Any, worker: int) -> None:
    """Gives a fork its own positions in the open files, and takes its parent's sockets away."""
    for descriptor in sorted({int(link.name) for link in Path("/proc/self/fd").iterdir()} - {0, 1, 2}):
        with suppress(OSError):  # the listing's own is closed
            if stat.S_ISSOCK(mode := os.fstat(descriptor).st_mode) or stat.S_ISREG(mode):
                own = os.open(f"/proc/self/fd/{descriptor}" if stat.S_ISREG(mode) else os.devnull, os.O_RDONLY)
                if stat.S_ISREG(mode):
                    os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, descriptor)
                os.close(own)
    if init:
        init(worker)


def _reaches_other_processes(dataset: Any) -> bool:
    """Whether reading it may change something that even a fork shares, such as a counter in shared memory."""
    return any(
        value.is_shared() and value.is_cpu
        if isinstance(value := variable.value, torch.Tensor)
        else package_of(type(value)) in ("multiprocessing", "ctypes", "subprocess")
        for variable in data_variables.find(dataset)
    )


def _checksum_in_worker(is_usual: bool, _: Any) -> int | None:
    """`is_usual` is false if the script's own loader has no workers, so that the dataset must not see one."""
    dataset = getattr(get_worker_info(), "dataset", None)
    if not is_usual:
        functions.hide_worker_info()
    return _checksum(dataset)


def _checksum(dataset: Any) -> int | None:
    def read() -> int:
        generators.seed()
        return digests.of_data([dataset[(len(dataset) - 1) * place // (_COUNT - 1)] for place in range(_COUNT)])

    first, second = read(), read()
    return first if first == second else None
