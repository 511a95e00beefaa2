"""Works out the first RNG states of ranks that have never loaded the script, when a job begins below its full size.

A generator that the script has seeded begins alike on all ranks, and any other begins anywhere. If a seed depends on
the rank, only that rank's own process can tell it.
"""

import functools
import linecache
import os
import pickle
import random
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from traceback import walk_stack
from typing import Any

import torch

from elasticjob.training import callers
from elasticjob.training.errors import NeedsFullSize, UnsupportedScript
from elasticjob.training.frameworks.patches import replaced
from elasticjob.training.frameworks.virtual import rng
from elasticjob.training.frameworks.virtual.ranks import Entry, VirtualRanks
from elasticjob.training.frameworks.virtual.readers import AT_FIRST_BATCH, AT_ITER
from elasticjob.training.groups import messages
from elasticjob.training.model_state import generators

_RANK = re.compile(r"rank\b|process_index|device_specific\s*=\s*True", re.IGNORECASE)
_ASSIGNMENT = re.compile(r"\s*([\w.]+) *[-+*]?=([^#]*)")

_seeds: dict[str, str] = {}  # the latest of each kind of generator
_places: dict[str, str] = {}  # where the script has worked one of those out from its rank
_has_stepped = False


@contextmanager
def noting(has_stepped: bool) -> Iterator[None]:
    """Records how the generators are seeded inside the block. `has_stepped` is whether the job has taken a step."""
    global _has_stepped
    _has_stepped = has_stepped
    with ExitStack() as stack:
        functions: list[tuple[Any, str, list[str]]] = [
            (torch, "manual_seed", ["torch", "cuda"]),
            (torch.cuda, "manual_seed", ["cuda"]),
            (random, "seed", ["python"]),
            *([(sys.modules["numpy"].random, "seed", ["numpy"])] if "numpy" in sys.modules else []),
        ]
        for owner, name, kinds in functions:
            stack.enter_context(replaced(owner, **{name: _noting(getattr(owner, name), kinds)}))
        yield


def first_entries(ranks: VirtualRanks) -> list[Entry]:
    """Returns an entry for every virtual rank. It is a collective."""
    number, entry = next(iter(ranks.entries().items()))
    rows = [pickle.loads(row) for row in messages.gather_bytes(pickle.dumps((number, entry, _seeds, _places)))]
    loaded: dict[int, Entry] = {number: entry for number, entry, _, _ in rows}
    if len(loaded) < ranks.full_size:
        _require_alike_seeds([seeds for _, _, seeds, _ in rows], [places for *_, places in rows])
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


def _require_alike_seeds(seeds: list[dict[str, str]], places: list[dict[str, str]]) -> None:
    place = next((f", at {place}" for own in places for place in own.values()), "")
    if place or any(own != seeds[0] for own in seeds):
        cause = f"The script seeds each rank differently while it loads{place}"
        raise UnsupportedScript(cause, "Seed them alike") if _has_stepped else NeedsFullSize(f"{cause}.")


def _noting(seed: Callable[..., Any], kinds: list[str]) -> Callable[..., Any]:
    @functools.wraps(seed)
    def note_and_seed(*arguments: Any, **keywords: Any) -> Any:
        value, frames = next(iter([*arguments, *keywords.values()]), None), list(walk_stack(sys._getframe(1)))
        if not frames[0][0].f_globals.get("__name__", "").startswith("elasticjob."):
            place = next((callers.Call(frame, "").place for frame, _ in frames if _seeds_by_rank(frame)), None)
            for kind in kinds:
                is_new = _seeds.pop(kind, None) != repr(value)  # Lightning repeats the script's seed
                _seeds.update({} if value is None else {kind: repr(value)})
                if is_new:
                    _places.pop(kind, None)
                _places.update({kind: place} if place else {})
        return seed(*arguments, **keywords)

    return note_and_seed


def _seeds_by_rank(frame: Any) -> bool:
    """Whether the script's line in that frame seeds by its rank, or by a variable that it has worked out from that."""
    if callers.is_framework(frame.f_globals.get("__name__") or ""):
        return False
    *earlier, line = linecache.getlines(frame.f_code.co_filename)[: frame.f_lineno] or [""]
    if "seed" not in line.lower():
        return False
    used = line.partition("#")[0]
    for text in reversed(earlier):
        assigned = _ASSIGNMENT.match(text)
        if assigned and re.search(rf"(?<![\w.]){re.escape(assigned[1])}(?![\w.(])", used):
            used += f" {assigned[2]}"
    return bool(_RANK.search(used))
