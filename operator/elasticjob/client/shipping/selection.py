"""Which files of a folder are shipped."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

from elasticjob.client.errors import ClientError

_NEVER_NEEDED = GitIgnoreSpec.from_lines([".git", "__pycache__/"])
_SECRETS = (
    *(".env", ".env.*", "*.env", ".envrc", "!.env.example", "!.env.sample", "!.env.template"),
    *("*.key", "*.p12", "*.pfx", "*.ppk", "*.jks", "id_rsa", "id_dsa", "id_ecdsa", "id_ed25519"),
    *(".ssh/", ".aws/", ".kube/", ".gnupg/", "kubeconfig", ".netrc", ".pypirc", ".git-credentials"),
    *(".npmrc", "token", "!token/", "credentials", "!credentials/", "credentials.json", "client_secret*.json"),
    *("secrets.json", "secrets.toml", "secrets.yaml", "secrets.yml"),
)
_KEY_SUFFIXES = (
    "",
    ".pem",
    ".json",
    ".yaml",
    ".yml",
    ".txt",
)  # such a file may be a key, as a service account's JSON is
_LARGEST_KEY = 64 * 1024
_FILE_END, _FOLDER_END, _ANY_END = "\0f", "\0d", "\0?"

_Rules = tuple[tuple[Path, GitIgnoreSpec], ...]  # each with the folder that it speaks of; the innermost comes last


@dataclass
class Selection:
    """Paths within the folder, in a fixed order."""

    paths: list[Path] = field(default_factory=list)  # files, links and folders
    secrets: list[Path] = field(default_factory=list)  # left out, as are these:
    dead_links: list[Path] = field(default_factory=list)  # which lead to nothing that is shipped


def select(folder: Path, include: Sequence[str] = ()) -> Selection:
    """All that git would not ignore, but for secrets. A pattern adds what it matches, and secrets that it names."""
    root, selection = folder.resolve(), Selection()
    include = [re.sub(r"^\./", "/", pattern) for pattern in include]
    wanted, named, secrets = (
        _compiled(include, "--include"),
        _rules(root, include, "--include"),
        _rules(root, _SECRETS, ""),
    )

    def visit(parent: Path, rules: _Rules, is_in_ignored: bool) -> None:
        rules += _rules_in(parent, ".gitignore")
        for path in sorted(parent.iterdir()):
            own, is_folder = path.relative_to(root), path.is_dir() and not path.is_symlink()
            name = f"{own}/" if is_folder else str(own)
            if _NEVER_NEEDED.match_file(name) or (is_folder and _is_environment(path)):
                continue
            is_wanted = wanted.match_file(name)
            is_ignored = is_in_ignored or _matches(path, is_folder, rules)
            if not is_wanted and is_ignored:
                if is_folder and any(pattern.lstrip("/").startswith(name) for pattern in include):
                    visit(path, rules, is_in_ignored=True)
            elif (_matches(path, is_folder, secrets) or _holds_a_key(path)) and not _matches(path, is_folder, named):
                selection.secrets.append(own)
            elif is_folder or path.is_symlink() or path.is_file():
                selection.paths.append(own)
                if is_folder:
                    visit(path, rules, is_in_ignored=False)

    visit(root, _rules_above(root), is_in_ignored=False)
    for pattern in include:
        if not any(_compiled([pattern], "--include").match_files(map(str, selection.paths))):
            raise ClientError(f"--include {pattern} matches no file in {root}")
    shipped = {root, *(root / path for path in selection.paths)}
    dead = {
        path
        for path in selection.paths
        if (root / path).is_symlink() and Path(os.path.realpath(root / path)) not in shipped
    }
    return Selection([path for path in selection.paths if path not in dead], selection.secrets, sorted(dead))


def _rules_above(folder: Path) -> _Rules:
    """Those of the repository that the folder is in."""
    rules: _Rules = ()
    for parent in (folder, *folder.parents):
        rules = (() if parent == folder else _rules_in(parent, ".gitignore")) + rules
        if (parent / ".git").exists():
            # A folder that the repository ignores as a whole has been asked for all the same.
            is_ignored = _matches(folder, True, rules)
            return () if is_ignored else _rules_in(parent, ".git/info/exclude") + rules
    return ()


def _rules_in(folder: Path, name: str) -> _Rules:
    if not (folder / name).is_file():
        return ()
    lines = (folder / name).read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
    return _rules(folder, lines, folder / name)


def _rules(folder: Path, patterns: Iterable[str], source: object) -> _Rules:
    return ((folder, _compiled((_for_whole_paths(pattern) for pattern in patterns if pattern.strip()), source)),)


def _compiled(patterns: Iterable[str], source: object) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(patterns)
    except (re.error, ValueError) as error:
        raise ClientError(f"{source} has a pattern that can't be read: {error}") from error


def _for_whole_paths(pattern: str) -> str:
    """pathspec also applies a pattern to all that is in a folder that it matches, which git's `!` does not.

    So patterns and paths both get an ending that no folder on the way has, and that tells a file from a folder.
    """
    pattern = re.sub(r"(?<!\\) +$", "", pattern)
    body = re.sub(r"(?<![^/!])\*\*$", "**/*", pattern.removesuffix("/"))
    return body + (_FOLDER_END if pattern.endswith("/") else _ANY_END)


def _matches(path: Path, is_folder: bool, rules: _Rules) -> bool:
    end = _FOLDER_END if is_folder else _FILE_END
    answers = (spec.check_file(f"{path.relative_to(base)}{end}").include for base, spec in reversed(rules))
    return next((answer for answer in answers if answer is not None), False)


def _is_environment(folder: Path) -> bool:
    return (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()


def _holds_a_key(path: Path) -> bool:
    may_be_one = path.suffix in _KEY_SUFFIXES and path.is_file() and path.stat().st_size <= _LARGEST_KEY
    return may_be_one and b"PRIVATE KEY-----" in path.read_bytes()
