"""Gives a forked worker the RNG state that it would have after a cold start.

A fork copies each generator that a package has made as it was imported. One with a fixed seed must keep its state.
Any other must be seeded anew, or all ranks and all restarts would draw the same numbers from it.
"""

import gc
import hashlib
import json
import os
import random
import socket
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import compress, filterfalse
from typing import Any

_DEEPEST = 8  # how deep to search nested containers that the garbage collector does not track

_unseeded: "weakref.WeakSet[random.Random]" = weakref.WeakSet()  # the operating system has seeded these
_varying: list[Any] = []  # their state differed in a second import, so their seeds are not fixed


@contextmanager
def noting_unseeded() -> Iterator[None]:
    """Records each `random.Random` that gets no explicit seed. That is the usual case, and needs no `SecondImport`."""
    kind: Any = random.Random
    seed, setstate = kind.seed, kind.setstate

    def note_and_seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
        with suppress(TypeError):  # a subclass may be unhashable
            (_unseeded.add if a is None else _unseeded.discard)(generator)
        seed(generator, a, version)

    def note_and_setstate(generator: random.Random, state: Any) -> None:
        with suppress(TypeError):
            _unseeded.discard(generator)
        setstate(generator, state)

    kind.seed, kind.setstate = note_and_seed, note_and_setstate
    try:
        yield
    finally:
        kind.seed, kind.setstate = seed, setstate


@contextmanager
def noting_global_seeds() -> Iterator[list[Any]]:
    """Collects the seeds that are given to the global generators of Python, NumPy and torch."""
    seeds: list[Any] = []
    modules: list[Any] = [module for name in ("random", "numpy.random") if (module := sys.modules.get(name))]
    originals, torch_seed = [module.seed for module in modules], sys.modules["torch"].initial_seed()

    def noting(seed: Callable[..., None]) -> Callable[..., None]:
        def note_and_seed(*arguments: Any, **keywords: Any) -> None:
            seeds.extend((*arguments, *keywords.values()))
            seed(*arguments, **keywords)

        return note_and_seed

    for module, original in zip(modules, originals, strict=True):
        module.seed = noting(original)
    try:
        yield seeds
    finally:
        for module, original in zip(modules, originals, strict=True):
            module.seed = original
        seeds.extend({sys.modules["torch"].initial_seed()} - {torch_seed})


class SecondImport:
    """A child process that imports the script's packages a second time, as another cold start would.

    It is forked before the first import. Comparing the two is the only way to tell a fixed seed from one that came from
    the clock or the operating system.
    """

    def __init__(self, import_all: Callable[[], object]) -> None:
        self._end, theirs = socket.socketpair()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                self._end.close()
                if theirs.recv(1):
                    _reseed_known()
                    import_all()
                    theirs.sendall(json.dumps([_digest(generator) for generator in _undecided()]).encode())
            finally:
                os._exit(0)
        theirs.close()

    def find_varying(self) -> bool:
        """Finds which of this process's generators have no fixed seed. Returns False if the child gave no answer."""
        if not (undecided := _undecided()):
            return True
        try:
            self._end.send(b"!")
            with self._end.makefile("rb") as answer:
                fixed = set(json.load(answer))
        except (OSError, ValueError):
            return False
        _varying.extend(generator for generator in undecided if _digest(generator) not in fixed)
        return True

    def close(self) -> None:
        with suppress(OSError):
            self._end.shutdown(socket.SHUT_RDWR)  # a package may have forked too
        self._end.close()
        os.waitpid(self._pid, 0)


def reseed() -> None:
    """Reseeds each generator that has no fixed seed. A worker calls this right after the fork."""
    _reseed_known()
    for generator in _varying:
        if isinstance(generator, random.Random):
            generator.seed(None)
        elif isinstance(generator, sys.modules["torch"].Generator):
            generator.seed()
        else:
            generator.__init__()  # NumPy's have no other way
    _varying.clear()


def _reseed_known() -> None:
    """Reseeds the global generators and the unseeded ones. Python reseeds its own global one after a fork."""
    sys.modules["torch"].default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    for generator in list(_unseeded):
        generator.seed(None)


def _undecided() -> list[Any]:
    """Returns the generators in this process whose seeds may or may not be fixed."""
    torch = sys.modules["torch"]
    kinds, known = (random.Random, torch.Generator), [vars(random)["_inst"], torch.default_generator, *_unseeded]
    if numpy_random := sys.modules.get("numpy.random"):
        kinds += (numpy_random.BitGenerator, numpy_random.SeedSequence)  # type: ignore[assignment]
        known += [bits := numpy_random.mtrand._rand._bit_generator, bits._seed_seq]
    found = _instances(kinds)
    for generator in known:
        found.pop(id(generator), None)
    return [generator for generator in found.values() if not isinstance(generator, random.SystemRandom)]


def _instances(kinds: tuple[type, ...]) -> dict[int, Any]:
    """Returns all instances of these classes, by id.

    `gc` does not list torch's generators, only what refers to them.
    """
    found, objects = dict[int, Any](), gc.get_objects()
    for _ in range(_DEEPEST):
        wanted = {kind for kind in set(map(type, objects)) if issubclass(kind, kinds)}
        found |= {id(each): each for each in compress(objects, map(wanted.__contains__, map(type, objects)))}
        objects = list(filterfalse(gc.is_tracked, gc.get_referents(*objects)))
    return found


def _digest(generator: Any) -> str:
    if isinstance(generator, random.Random):
        state = random.Random.getstate(generator)
    else:
        state = generator.get_state() if hasattr(generator, "get_state") else generator.state
    return hashlib.sha256(json.dumps(state, default=lambda array: array.tolist()).encode()).hexdigest()
