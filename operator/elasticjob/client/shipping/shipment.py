"""Ships a folder to a job as immutable Secrets, with an init container that unpacks them in each pod."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from elasticjob.api.model import Json
from elasticjob.client.errors import ClientError
from elasticjob.client.shipping import archive, selection, unpack

HOME = "/elasticjob-code"
PROJECT = f"{HOME}/project"
_PARTS = "/elasticjob-parts"
_PART_BYTES = 1_000_000  # a Secret holds 1 MiB
_MOST_NAMED = 10


class Shipment:
    """The snapshot of a folder, of a requirements file, or of both."""

    def __init__(
        self,
        folder: Path | None,
        requirements: Path | None,
        include: Sequence[str],
        script: str | None,
        warn: Callable[[str], None],
    ) -> None:
        """Selects and packs the files. `script` is the path within the folder of the file to run, if known."""
        self._root = folder and folder.resolve()
        self._files = {"project": Path.cwd().resolve()}  # a placeholder for the directory entry; any folder would do
        self._requirements: str | None = None
        own = requirements and place_in(folder, requirements)
        if self._root:
            script = script and os.path.normpath(script)
            selected = selection.select(self._root, include, named=[name for name in (script, own) if name])
            self._files |= {f"project/{path}": self._root / path for path in selected.paths}
            _tell_what_is_left_out(selected, warn)
            if script and f"project/{script}" not in self._files:
                why = "is left out; name it with --include" if (self._root / script).exists() else "does not exist"
                raise ClientError(f"{script} in {self._root} {why}")
        if requirements:
            self._requirements = f"project/{own}" if own else "requirements.txt"
            self._files.setdefault(self._requirements, requirements.resolve(strict=True))
        self.packed = archive.pack(self._files, self._root or Path.cwd())

    def contents(self) -> list[dict[str, bytes]]:
        """Returns the files of each Secret."""
        parts = (self.packed[start : start + _PART_BYTES] for start in range(0, len(self.packed), _PART_BYTES))
        first, *others = ({f"part-{number:03}": part} for number, part in enumerate(parts))
        return [first | {"unpack.py": Path(unpack.__file__).read_bytes()}, *others]

    def add_to(self, pod: Json, secrets: Sequence[str]) -> None:
        """Changes a pod's spec so that its trainer finds the folder and the packages."""
        trainer, sources = pod["containers"][0], [{"secret": {"name": name}} for name in secrets]
        volumes = [{"name": "code", "emptyDir": {}}, {"name": "code-parts", "projected": {"sources": sources}}]
        pod.setdefault("volumes", []).extend(volumes)
        trainer.setdefault("volumeMounts", []).append({"name": "code", "mountPath": HOME})
        requirements = [f"{HOME}/{self._requirements}"] if self._requirements else []
        unpacker = {name: trainer[name] for name in ("image", "env", "envFrom") if name in trainer} | {
            "name": "unpack",
            "command": ["python3", f"{_PARTS}/unpack.py", HOME, *requirements],
            "volumeMounts": [*trainer["volumeMounts"], {"name": "code-parts", "mountPath": _PARTS}],
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }
        limits = trainer.get("resources", {}).get("limits", {})
        if own := {kind: limits[kind] for kind in ("cpu", "memory") if kind in limits}:
            unpacker["resources"] = {"limits": own}  # a ResourceQuota asks for them in every container
        pod["initContainers"] = [unpacker]
        if self._root:
            trainer["workingDir"] = PROJECT
        if self._requirements:
            trainer["command"] = _with_packages(trainer["command"])


def place_in(folder: Path | None, file: Path) -> str | None:
    """Returns a local file's path relative to the folder, or None if it is outside."""
    root, path = folder and folder.resolve(), file.parent.resolve() / file.name
    return str(path.relative_to(root)) if root and path.is_relative_to(root) else None


def _tell_what_is_left_out(selected: selection.Selection, warn: Callable[[str], None]) -> None:
    for paths, why, remedy in (
        (selected.secrets, "secrets", " To ship one, name it with --include."),
        (selected.dead_links, "links to what is not shipped", ""),
        (selected.untracked, "untracked", " To ship one, `git add` it or name it with --include."),
        (selected.hidden, "hidden", " To ship one, name it with --include."),
    ):
        if paths:
            warn(f"left out as {why}: {_listed(paths)}.{remedy}")


def _with_packages(command: list[str]) -> list[str]:
    """Returns the command, changed to run in the virtual environment that has the requirements.

    Setting PATH in the pod's spec would replace the image's, so a shell extends it for any command but torchrun and
    Python.
    """
    programs = f"{HOME}/packages/bin"
    if command[0] in ("torchrun", "python", "python3"):
        return [f"{programs}/{command[0]}", *command[1:]]
    return ["sh", "-c", f'PATH="$ELASTICJOB_HOME/bin:{programs}:$PATH" exec "$@"', "sh", *command]


def _listed(paths: Sequence[Path]) -> str:
    more = f" and {len(paths) - _MOST_NAMED} more" if len(paths) > _MOST_NAMED else ""
    return ", ".join(map(str, paths[:_MOST_NAMED])) + more
