"""Keeps one round's device meshes out of the next.

torch caches DTensor results by mesh, and treats two meshes of one shape as equal. A later round would then get back a
mesh in which this process had another rank, and so the wrong shard of each tensor.
"""

import functools
import sys
import weakref
from typing import Any

from torch.distributed.device_mesh import DeviceMesh

_made: list[weakref.ref[DeviceMesh]] = []
_generation = 1


@functools.cache
def tell_apart() -> None:
    """Marks each new mesh with its round, in a field that counts in its equality and that only torch's tests use."""
    make: Any = DeviceMesh.__init__

    @functools.wraps(make)
    def make_and_mark(mesh: Any, /, *arguments: Any, **keywords: Any) -> None:
        make(mesh, *arguments, **keywords)
        mesh._thread_id, mesh._hash = _generation, None
        _made.append(weakref.ref(mesh))

    DeviceMesh.__init__ = make_and_mark  # type: ignore[method-assign, assignment]


def forget() -> None:
    """Clears the round's meshes, so that one left in a cache does not keep its groups and their threads alive."""
    global _generation
    if not _made:
        return
    _generation += 1
    for reference in _made:
        getattr(reference(), "_pg_registry", {}).clear()
    _made.clear()
    if tracking := sys.modules.get("torch.distributed.tensor._random"):
        vars(tracking)["_rng_tracker"] = None
    if dynamo := sys.modules.get("torch._dynamo"):
        _make_room_for_graphs(dynamo)


def _make_room_for_graphs(dynamo: Any) -> None:
    """Drops the compiled graphs if some function is halfway to the limit of recompilations.

    A graph that takes DTensors serves only its own round's mesh, and past that limit the function would run eagerly.
    Other graphs can be used again, so they are kept while there is room.
    """
    codes = filter(None, (reference() for reference in dynamo.convert_frame.input_codes.seen))
    most = max((len(dynamo.eval_frame._debug_get_cache_entry_list(code)) for code in codes), default=0)
    if 2 * most >= dynamo.config.cache_size_limit:
        dynamo.reset_code_caches()
