"""Decides which files of a folder are shipped."""

import os
import re
import tempfile
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from elasticjob.client.errors import ClientError
from elasticjob.client.shipping import credentials
from elasticjob.client.shipping.git import Git, composed

MAX_DEPTH = 100


class Selection(NamedTuple):
    """Relative paths, in a fixed order. `paths` are shipped, and the other lists are left out with a warning."""

    paths: list[Path]  # files, links and folders
    secrets: list[Path]
    untracked: list[Path]  # in a repository; Python's sources come first
    hidden: list[Path]  # outside a repository
    dead_links: list[Path]  # symlinks whose targets are not shipped


class _Kind(Enum):
    SHIPPED = auto()
    IGNORED = auto()
    SECRET = auto()
    UNTRACKED = auto()
    HIDDEN = auto()


def select(folder: Path, include: Sequence[str] = (), named: Sequence[str] = ()) -> Selection:
    """Selects the files that git tracks or, outside a repository, those that are neither hidden nor ignored.

    An `include` pattern adds what it matches. Secrets are left out unless a pattern spells out their name, and not
    just their folder's. A `named` file is added if it is merely untracked or hidden.
    """
    root = folder.resolve(strict=True)
    with tempfile.TemporaryDirectory() as scratch:
        patterns = _Patterns(include, Path(scratch))
        walk = _Walk(root, patterns, named, Path(scratch))
        walk.visit(root)
        found = {kind: sorted(paths) for kind, paths in walk.found.items()}
        if (unused := patterns.without_a_match(found[_Kind.SHIPPED])) is not None:
            raise ClientError(f"--include {unused} matches no file in {root}")
    # A folder that is not selected itself may hold something that is.
    paths = {*found[_Kind.SHIPPED], *map(Path, _folders_of(map(Path.as_posix, found[_Kind.SHIPPED])))}
    shipped = {root, *(root / path for path in paths)}
    dead = {path for path in paths if (root / path).is_symlink() and Path(os.path.realpath(root / path)) not in shipped}
    untracked = sorted(found[_Kind.UNTRACKED], key=lambda path: path.suffix != ".py")
    return Selection(sorted(paths - dead), found[_Kind.SECRET], untracked, found[_Kind.HIDDEN], sorted(dead))


class _Entry(NamedTuple):
    path: Path
    name: str  # within the shipped folder, and with a slash at the end of a folder's
    is_folder: bool
    is_shut_out: bool  # a parent folder is left out, and was entered only for an --include pattern


class _Patterns:
    """The patterns of --include. git matches each as the only line of an ignore file."""

    def __init__(self, patterns: Sequence[str], scratch: Path) -> None:
        self._lines = [re.sub(r"^(!?)\./", r"\1/", pattern) for pattern in patterns]
        self._matchers = []
        (nothing := scratch / "nothing").mkdir()
        for number, line in enumerate(self._lines):
            (file := scratch / str(number)).write_bytes(os.fsencode(line.removeprefix("!")))
            self._matchers.append(Git.without_repository(nothing, scratch, "-c", f"core.excludesFile={file}"))

    def match(self, names: Sequence[str]) -> tuple[set[str], set[str]]:
        """Returns the names that the patterns include, and those of them whose own name a pattern spells out."""
        wanted, named = set[str](), set[str]()
        folders = {name: name.rstrip("/").rpartition("/")[0] + "/" for name in names}
        for line, matcher in zip(self._lines, self._matchers, strict=True):
            found = matcher.ignored([*names, *{*folders.values()} - {"/"}])
            if line.startswith("!"):
                wanted -= found
            else:
                wanted |= found
                if not re.search(r"[*?[]", line.rstrip("/").rpartition("/")[2]):
                    named |= {name for name in names if name in found and folders[name] not in found}
        return wanted, named & wanted

    def lead_into(self, folder: str) -> bool:
        return any(line.lstrip("/").startswith(folder) for line in self._lines)

    def without_a_match(self, paths: Sequence[Path]) -> str | None:
        names = [path.as_posix() for path in paths]
        pairs = zip(self._lines, self._matchers, strict=True)
        return next((line for line, git in pairs if not line.startswith("!") and not git.ignored(names)), None)


class _Walk:
    """Walks the folder level by level, so that git is asked about many paths at once."""

    def __init__(self, root: Path, patterns: _Patterns, files: Sequence[str], scratch: Path) -> None:
        self.found: dict[_Kind, list[Path]] = {kind: [] for kind in _Kind}
        self._root, self._patterns, self._files, self._scratch = root, patterns, files, scratch

    def visit(self, top: Path) -> None:
        """Selects from the root, or from a repository within it, which has its own index and ignore files."""
        git, tracked = _repository_of(top) or (Git.without_repository(top, self._scratch), None)
        folders = [(top, False)]
        while folders:
            entries = [entry for folder, is_shut_out in folders for entry in self._list(folder, is_shut_out)]
            places = [entry.path.relative_to(top).as_posix() for entry in entries]
            ignored, (wanted, named) = git.ignored(places), self._patterns.match([entry.name for entry in entries])
            folders = []
            for entry, place in zip(entries, places, strict=True):
                is_tracked = None if tracked is None else composed(place) in tracked
                is_ignored = entry.is_shut_out or (place in ignored and not is_tracked)
                kind = self._kind(entry, is_ignored, is_tracked, entry.name in wanted, entry.name in named)
                if not (entry.is_folder and kind is _Kind.UNTRACKED):  # its files are listed
                    self.found[kind].append(Path(entry.name))
                is_open = kind in (_Kind.SHIPPED, _Kind.UNTRACKED)
                if entry.is_folder and kind is _Kind.SHIPPED and (entry.path / ".git").exists():
                    self.visit(entry.path)
                elif entry.is_folder and (is_open or self._patterns.lead_into(entry.name)):
                    folders.append((entry.path, not is_open))

    def _kind(self, entry: _Entry, is_ignored: bool, is_tracked: bool | None, is_wanted: bool, is_named: bool) -> _Kind:
        """Decides whether an entry is shipped, or else why not. `is_tracked` is None outside a repository."""
        if is_ignored and not is_wanted:
            return _Kind.IGNORED
        if not is_named and credentials.is_secret(entry.path, entry.is_folder):
            return _Kind.SECRET
        if is_wanted or is_tracked or entry.name in self._files:
            return _Kind.SHIPPED
        if is_tracked is not None:
            return _Kind.UNTRACKED
        if entry.path.name.startswith((".git", ".DS_Store")):  # nobody would miss these
            return _Kind.IGNORED
        return _Kind.HIDDEN if entry.path.name.startswith(".") else _Kind.SHIPPED

    def _list(self, folder: Path, is_shut_out: bool) -> Iterable[_Entry]:
        parts = folder.relative_to(self._root).parts
        if len(parts) > MAX_DEPTH:
            raise ClientError(f"{self._root / parts[0]} has folders more than {MAX_DEPTH} deep, which is the limit")
        prefix = "".join(f"{part}/" for part in parts)
        with os.scandir(folder) as found:
            for item in found:
                path, is_folder = Path(item), item.is_dir(follow_symlinks=False)
                is_needless = item.name == ".git" or (is_folder and _is_generated(path))
                if not is_needless and (is_folder or item.is_symlink() or item.is_file()):
                    yield _Entry(path, prefix + item.name + "/" * is_folder, is_folder, is_shut_out)


def _repository_of(folder: Path) -> tuple[Git, set[str]] | None:
    """Returns the folder's git, with the files that it tracks and their folders, if the folder is in a repository."""
    git = Git(folder)
    if not git.is_in_repository():
        return None
    files = git.tracked()
    # The user asked for this folder although its repository ignores all of it, so treat it as outside the repository.
    if not files and not (folder / ".git").exists() and Git(folder.parent).ignored([folder.name]):
        return None
    return git, files | _folders_of(files)


def _folders_of(paths: Iterable[str]) -> set[str]:
    folders: set[str] = set()
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in folders:
            folders.add(path)
    return folders


def _is_generated(folder: Path) -> bool:
    return folder.name == "__pycache__" or (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()
