"""Works out the first RNG states of ranks that have never loaded the script, when a job begins below its full size.

A generator that the script has seeded begins alike on all ranks, and any other begins anywhere. If a seed depends on
the rank, only that rank's own process can tell it.
"""

import functools
import os
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from elasticjob.training.errors import NeedsFullSize, UnsupportedScript
from elasticjob.training.frameworks.patches import replaced
from elasticjob.training.frameworks.virtual import rng
from elasticjob.training.frameworks.virtual.ranks import Entry, VirtualRanks
from elasticjob.training.frameworks.virtual.readers import AT_FIRST_BATCH, AT_ITER
from elasticjob.training.groups import messages
from elasticjob.training.model_state import generators

_seeds: dict[str, str] = {}  # the latest of each kind of generator
_has_stepped = _has_worked_out = False


@contextmanager
def noting(has_stepped: bool) -> Iterator[None]:
    """Records how the generators are seeded inside the block. `has_stepped` is whether the job has taken a step."""
    global _has_stepped
    _has_stepped = has_stepped
    with _wrapping(_noting):
        yield


@contextmanager
def calls() -> Iterator[list[str]]:
    """Yields a list, which gets the kinds of generator that are seeded inside the block."""
    seeded: list[str] = []

    def listing(seed: Callable[..., Any], kinds: list[str]) -> Callable[..., Any]:
        def list_and_seed(*arguments: Any, **keywords: Any) -> Any:
            seeded.extend(kinds)
            return seed(*arguments, **keywords)

        return list_and_seed

    with _wrapping(listing):
        yield seeded


@contextmanager
def _wrapping(wrap: Callable[[Callable[..., Any], list[str]], Any]) -> Iterator[None]:
    functions: list[tuple[Any, str, list[str]]] = [
        *((owner, "manual_seed", ["torch", "cuda"]) for owner in (torch, torch.random)),
        *((torch.cuda, name, ["cuda"]) for name in ("manual_seed", "manual_seed_all")),
        (random, "seed", ["python"]),
        *([(sys.modules["numpy"].random, "seed", ["numpy"])] if "numpy" in sys.modules else []),
    ]
    with ExitStack() as stack:
        for owner, name, kinds in functions:
            stack.enter_context(replaced(owner, **{name: wrap(getattr(owner, name), kinds)}))
        yield


def first_entries(ranks: VirtualRanks) -> list[Entry]:
    """Returns an entry for every virtual rank. It is a collective."""
    global _has_worked_out
    number, entry = next(iter(ranks.entries().items()))
    rows = [pickle.loads(row) for row in messages.gather_bytes(pickle.dumps((number, entry, _seeds)))]
    loaded: dict[int, Entry] = {number: entry for number, entry, _ in rows}
    _has_worked_out = len(loaded) < ranks.full_size
    require_alike([seeds for _, _, seeds in rows])
    procs, seeded = int(os.environ["LOCAL_WORLD_SIZE"]), rows[0][2]
    # The last one is taken, since rank 0 may have drawn more as it prepared the data.
    by_local_rank: dict[int, Entry] = {number % procs: entry for number, entry in sorted(loaded.items())}

    def like_another(number: int) -> Entry:
        other = by_local_rank[number % procs]
        new = {kind: state for kind, state in fresh(other, number).items() if kind not in seeded}
        return other | new | {name: other[name] | new for name in (AT_ITER, AT_FIRST_BATCH) if other.get(name)}

    return [loaded.get(number) or like_another(number) for number in range(ranks.full_size)]


def fresh(other: Entry, number: int) -> rng.States:
    """Returns RNG states for that rank which have nothing in common with another's, and are the same in any process."""
    with generators.kept():
        generators.seed(other["torch"], other["python"], number)
        return rng.read()


def noted() -> dict[str, str]:
    """Returns the latest seed of each kind of generator, while the script loaded."""
    return dict(_seeds)


def require_alike(rows: list[dict[str, str]]) -> None:
    """Raises if the ranks' seeds differ, and this process has worked out the first states of absent ranks."""
    if _has_worked_out and any(own != rows[0] for own in rows):
        cause = "The script seeds each rank differently while it loads"
        raise UnsupportedScript(cause, "Seed them alike") if _has_stepped else NeedsFullSize(f"{cause}.")


def _noting(seed: Callable[..., Any], kinds: list[str]) -> Callable[..., Any]:
    @functools.wraps(seed)
    def note_and_seed(*arguments: Any, **keywords: Any) -> Any:
        value = next(iter([*arguments, *keywords.values()]), None)
        for kind in () if sys._getframe(1).f_globals.get("__name__", "").startswith("elasticjob.") else kinds:
            _seeds.pop(kind, None)
            _seeds.update({} if value is None else {kind: repr(value)})
        return seed(*arguments, **keywords)

    return note_and_seed
