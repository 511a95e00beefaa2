"""Which files of a folder are shipped."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

_NEVER_NEEDED = GitIgnoreSpec.from_lines([".git", "__pycache__/"])
_SECRETS = GitIgnoreSpec.from_lines(
    [
        *(".env", ".env.*", "*.env", ".envrc", "!.env.example", "!.env.sample", "!.env.template"),
        *("*.key", "*.p12", "*.pfx", "*.ppk", "*.jks", "id_rsa", "id_dsa", "id_ecdsa", "id_ed25519"),
        *(".ssh/", ".aws/", ".kube/", ".gnupg/", "kubeconfig", ".netrc", ".pypirc", ".git-credentials"),
    ]
)
_KEY_SUFFIXES = ("", ".pem", ".json", ".txt")  # such a file may be a key, as a service account's JSON is
_LARGEST_KEY = 64 * 1024
_FILE_END, _FOLDER_END, _ANY_END = "\0f", "\0d", "\0?"

_Rules = tuple[tuple[Path, GitIgnoreSpec], ...]  # each with the folder that it speaks of; the innermost comes last


@dataclass
class Selection:
    """Paths within the folder, in a fixed order."""

    paths: list[Path] = field(default_factory=list)  # files, links and folders
    secrets: list[Path] = field(default_factory=list)  # left out, as are these:
    outside_links: list[Path] = field(default_factory=list)


def select(folder: Path, include: Sequence[str] = ()) -> Selection:
    """All that git would not ignore, but for secrets. What matches one of the patterns is taken in any case."""
    root, wanted, selection = folder.resolve(), GitIgnoreSpec.from_lines(include), Selection()

    def visit(parent: Path, rules: _Rules, is_in_ignored: bool) -> None:
        rules += _rules_in(parent, ".gitignore")
        for path in sorted(parent.iterdir()):
            own, is_folder = path.relative_to(root), path.is_dir() and not path.is_symlink()
            name = f"{own}/" if is_folder else str(own)
            if _NEVER_NEEDED.match_file(name) or (is_folder and _is_environment(path)):
                continue
            is_wanted = wanted.match_file(name)
            is_ignored = is_in_ignored or _is_ignored(path, is_folder, rules)
            if not is_wanted and is_ignored:
                if is_folder and any(pattern.lstrip("/").startswith(name) for pattern in include):
                    visit(path, rules, is_in_ignored=True)
            elif not is_wanted and _is_secret(path, name):
                selection.secrets.append(own)
            elif path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(root):
                selection.outside_links.append(own)
            elif is_folder or path.is_symlink() or path.is_file():
                selection.paths.append(own)
                if is_folder:
                    visit(path, rules, is_in_ignored=False)

    visit(root, _rules_above(root), is_in_ignored=False)
    return selection


def _rules_above(folder: Path) -> _Rules:
    """Those of the repository that the folder is in."""
    rules: _Rules = ()
    for parent in (folder, *folder.parents):
        rules = (() if parent == folder else _rules_in(parent, ".gitignore")) + rules
        if (parent / ".git").exists():
            # A folder that the repository ignores as a whole has been asked for all the same.
            is_ignored = _is_ignored(folder, True, rules)
            return () if is_ignored else _rules_in(parent, ".git/info/exclude") + rules
    return ()


def _rules_in(folder: Path, name: str) -> _Rules:
    if not (folder / name).is_file():
        return ()
    lines = (folder / name).read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
    return ((folder, GitIgnoreSpec.from_lines(_for_whole_paths(line) for line in lines if line.strip())),)


def _for_whole_paths(pattern: str) -> str:
    """pathspec also applies a pattern to all that is in a folder that it matches, which git's `!` does not.

    So patterns and paths both get an ending that no folder on the way has, and that tells a file from a folder.
    """
    pattern = re.sub(r"(?<!\\) +$", "", pattern)
    body = re.sub(r"(?<![^/!])\*\*$", "**/*", pattern.removesuffix("/"))
    return body + (_FOLDER_END if pattern.endswith("/") else _ANY_END)


def _is_ignored(path: Path, is_folder: bool, rules: _Rules) -> bool:
    end = _FOLDER_END if is_folder else _FILE_END
    answers = (spec.check_file(f"{path.relative_to(base)}{end}").include for base, spec in reversed(rules))
    return next((answer for answer in answers if answer is not None), False)


def _is_environment(folder: Path) -> bool:
    return (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()


def _is_secret(path: Path, name: str) -> bool:
    may_be_a_key = path.suffix in _KEY_SUFFIXES and path.is_file() and path.stat().st_size <= _LARGEST_KEY
    return _SECRETS.match_file(name) or (may_be_a_key and b"PRIVATE KEY-----" in path.read_bytes())
