"""Which files of a folder are shipped."""

import os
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

    def visit(parent: Path, rules: _Rules, is_ignored: bool) -> None:
        rules += _rules_in(parent, ".gitignore")
        for path in sorted(parent.iterdir()):
            own, is_folder = path.relative_to(root), path.is_dir() and not path.is_symlink()
            name = f"{own}/" if is_folder else str(own)
            is_wanted = wanted.match_file(name)
            is_left_out = not is_wanted and (is_ignored or _is_ignored(path, is_folder, rules))
            if _NEVER_NEEDED.match_file(name) or (is_folder and _is_environment(path)):
                continue
            if is_left_out:
                if is_folder and any(pattern.lstrip("/").startswith(name) for pattern in include):
                    visit(path, rules, True)
            elif not is_wanted and not (is_folder and path.name.endswith(".env")) and _is_secret(path, name):
                selection.secrets.append(own)
            elif path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(root):
                selection.outside_links.append(own)
            elif is_folder or path.is_symlink() or path.is_file():
                selection.paths.append(own)
                if is_folder:
                    visit(path, rules, False)

    visit(root, _rules_above(root), False)
    return selection


def _rules_above(folder: Path) -> _Rules:
    """Those of the repository that the folder is in."""
    rules: _Rules = ()
    for parent in (folder, *folder.parents):
        rules = (() if parent == folder else _rules_in(parent, ".gitignore")) + rules
        if (parent / ".git").exists():
            # A folder that the repository ignores as a whole has been asked for all the same.
            return () if _is_ignored(folder, True, rules) else _rules_in(parent, ".git/info/exclude") + rules
    return ()


def _rules_in(folder: Path, name: str) -> _Rules:
    if not (folder / name).is_file():
        return ()
    lines = (folder / name).read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
    return ((folder, GitIgnoreSpec.from_lines(lines)),)


def _is_ignored(path: Path, is_folder: bool, rules: _Rules) -> bool:
    answers = (spec.check_file(f"{path.relative_to(base)}{'/' * is_folder}").include for base, spec in reversed(rules))
    return next((answer for answer in answers if answer is not None), False)


def _is_environment(folder: Path) -> bool:
    return (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()


def _is_secret(path: Path, name: str) -> bool:
    may_be_a_key = path.suffix in _KEY_SUFFIXES and path.is_file() and path.stat().st_size <= _LARGEST_KEY
    return _SECRETS.match_file(name) or (may_be_a_key and b"PRIVATE KEY-----" in path.read_bytes())
