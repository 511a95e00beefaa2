"""Records what a script has imported, and preloads that in the fork server for its next start.

A package is safe to import ahead unless it starts threads or CUDA or sets a seed, all of which a fork loses, or reads a
variable that has another value in a worker.
"""

import glob
import hashlib
import json
import os
import re
import sys
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any, NamedTuple

from elasticjob.agent.in_worker import generators

_OF_A_ROUND = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")  # suffixes of per-round variables
_FEW_MODULES = 20
_SURVIVE_A_FORK = ("jemalloc_bg_thd",)  # pyarrow's, which datasets and pandas import
# These modules cache the rank in `rank_zero_only.rank`, which is corrected after the fork.
_KEEP_THE_RANK = {
    "lightning.fabric.utilities.rank_zero": "RANK",
    "lightning_fabric.utilities.rank_zero": "RANK",
    "torchmetrics.utilities.prints": "LOCAL_RANK",
}


class Imports(NamedTuple):
    """The installed modules that a script had imported by its first step, and the variables that it had set."""

    modules: list[str]
    variables: dict[str, str]  # with digests of their values

    def encode(self) -> bytes:
        return zlib.compress(json.dumps({"version": 1, **self._asdict()}).encode())

    @classmethod
    def decode(cls, data: bytes) -> "Imports":
        fields = json.loads(zlib.decompress(data))
        return cls(fields["modules"], fields["variables"])

    def without(self, packages: Collection[str]) -> "Imports":
        return self._replace(modules=[name for name in self.modules if name.partition(".")[0] not in packages])


def of_this_process(first_environment: Mapping[str, str], preloaded: Collection[str]) -> Imports:
    """Returns the installed modules that this process has imported, and the variables that it has set.

    The script's own modules are left out, because importing them may have any side effect. There are no modules if
    the script has added next to nothing to those that were `preloaded`, since another fork server would gain nothing.
    """
    records = [path for folder in sys.path[1:] for path in glob.glob(f"{glob.escape(folder)}/*.dist-info/RECORD")]
    installed = tuple({path.rsplit("/", 2)[0] + "/" for path in records})
    specs = ((name, getattr(module, "__dict__", {}).get("__spec__")) for name, module in sys.modules.copy().items())
    modules = [name for name, spec in specs if spec and spec.name == name and str(spec.origin).startswith(installed)]
    variables = {name: _digest(value) for name, value in os.environ.items() if first_environment.get(name) != value}
    own = {(getattr(sys.modules["__main__"], "__package__", None) or "").partition(".")[0]}
    for path in records:
        if os.path.exists(path.replace("/RECORD", "/direct_url.json")):  # as after `pip install .`
            with open(path, encoding="utf-8") as file:
                own.update(re.split("[/.,]", line)[0] for line in file)
    found = Imports(modules, variables).without(own)
    added = set(found.modules).difference(preloaded)
    is_little = len(added) <= _FEW_MODULES and all(name.partition(".")[0] in preloaded for name in added)
    return Imports([], {}) if is_little else found


def import_ahead(imports: Imports) -> dict[str, str]:
    """Imports those modules. Returns the packages after which this process must not be forked, each with the reason."""
    unsafe = {}
    # numpy.random is imported first, so that a package which seeds it is detected.
    for name in sorted(imports.modules, key=lambda name: name != "numpy.random"):
        if name in sys.modules:
            continue
        package = name.partition(".")[0]
        with _noting_variables() as read, generators.noting_global_seeds() as seeds, suppress(Exception):
            import_module(name)  # if it raises, the script will meet that error itself
        if started := started_by_imports():
            return {package: f"starts {started}"}
        if seeds:
            return {package: "sets a seed"}
        for variable in read:
            if variable.endswith(_OF_A_ROUND):
                unsafe[package] = f"reads {variable}"
            elif variable in imports.variables and imports.variables[variable] != _digest(os.environ.get(variable)):
                unsafe[package] = f"reads {variable}, which the script sets,"
    return unsafe


def started_by_imports() -> str | None:
    """Returns "CUDA" or "threads" if this process has started either, which a fork would lose, and else None."""
    if sys.modules["torch"].cuda.is_initialized():
        return "CUDA"
    if _has_threads():
        if (pid := os.fork()) == 0:  # a fork makes OpenBLAS stop its threads
            os._exit(0)
        os.waitpid(pid, 0)
    return "threads" if _has_threads() else None


def correct_ranks() -> None:
    """Sets the rank that some packages cache on import. A worker calls this right after the fork."""
    for name, variable in _KEEP_THE_RANK.items():
        if module := sys.modules.get(name):
            module.rank_zero_only.rank = int(os.environ[variable])


def _has_threads() -> bool:
    names = []
    for path in glob.glob("/proc/self/task/*/comm"):
        with suppress(OSError), open(path) as file:  # it may have just ended
            names.append(file.read().strip())
    return sum(name not in _SURVIVE_A_FORK for name in names) > 1


def _digest(value: str | None) -> str:
    """Hashes a variable's value, because it may be a secret and the result is stored in etcd."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


@contextmanager
def _noting_variables() -> Iterator[set[str]]:
    """Collects the names that are looked up in `os.environ`."""
    kind: Any = type(os.environ)
    look_up, read = kind.__getitem__, set[str]()

    def note_and_look_up(environment: Any, name: str) -> Any:
        caller: Any = sys._getframe(1)
        while caller.f_globals.get("__name__") in ("os", "collections.abc", "_collections_abc"):
            caller = caller.f_back
        if isinstance(name, str) and caller.f_globals.get("__name__") not in _KEEP_THE_RANK:
            read.add(name)
        return look_up(environment, name)

    kind.__getitem__ = note_and_look_up
    try:
        yield read
    finally:
        kind.__getitem__ = look_up
