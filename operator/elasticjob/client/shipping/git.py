"""Asks git which files it tracks and which it ignores, so that the rules are exactly those that the user knows."""

import os
import subprocess
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from elasticjob.client.errors import ClientError

# Before 2.41, git takes exponential time over a pattern with many stars. Any other batch takes a moment.
MATCH_SECONDS = 10
_BATCH = 2000
_OF_A_HOOK = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


class Git:
    """Runs git in one folder. Paths are relative to that folder, with slashes."""

    def __init__(self, folder: Path, *options: str) -> None:
        self._folder, self._options = folder, options

    @classmethod
    def without_repository(cls, folder: Path, scratch: Path, *options: str) -> "Git":
        """Returns a `Git` that treats the folder as the work tree of an empty repository, created in `scratch`."""
        if not (empty := scratch / "empty.git").exists():
            cls(scratch)._output("init", "--bare", "--template=", str(empty))
        return cls(folder, f"--git-dir={empty}", f"--work-tree={folder}", *options)

    def is_in_repository(self) -> bool:
        done = self._run("rev-parse", "--is-inside-work-tree")
        return b"not a git repository" not in done.stderr and self._checked(done).strip() == b"true"

    def tracked(self) -> set[str]:
        """Returns the files in the index, in their `composed` form. A submodule is one entry."""
        return {composed(os.fsdecode(name)) for name in self._output("ls-files", "-z").split(b"\0")[:-1]}

    def ignored(self, paths: Sequence[str]) -> set[str]:
        """Returns the paths that a pattern ignores, directly or through a parent folder."""
        found: set[str] = set()
        for batch in (paths[start : start + _BATCH] for start in range(0, len(paths), _BATCH)):
            names = b"".join(b"./" + os.fsencode(path) + b"\0" for path in batch)  # a leading colon would be magic
            words = ("check-ignore", "--no-index", "--verbose", "--non-matching", "-z", "--stdin")
            try:
                done = self._run(*words, stdin=names, timeout=MATCH_SECONDS)
            except subprocess.TimeoutExpired:
                raise ClientError(
                    f"git has not matched its patterns in {MATCH_SECONDS} s. Simplify the one with many stars, in "
                    "--include or in an ignore file"
                ) from None
            # Each path gets four fields: the source, the line, the pattern that decides, and the path.
            patterns = self._checked(done, fine=(0, 1)).split(b"\0")[2::4]
            found.update(path for path, pattern in zip(batch, patterns, strict=True) if pattern[:1] not in (b"", b"!"))
        return found

    def _output(self, *words: str) -> bytes:
        return self._checked(self._run(*words))

    def _run(self, *words: str, stdin: bytes = b"", timeout: float | None = None) -> subprocess.CompletedProcess[bytes]:
        # In a git hook, these variables would lead to the hook's own repository.
        env = {name: value for name, value in os.environ.items() if name not in _OF_A_HOOK} | {"LC_ALL": "C"}
        command = ["git", "-C", str(self._folder), *self._options, *words]
        try:
            return subprocess.run(command, input=stdin, env=env, capture_output=True, timeout=timeout)
        except FileNotFoundError:
            raise ClientError("--dir needs git on the PATH, to tell which files are tracked or ignored") from None

    def _checked(self, done: subprocess.CompletedProcess[bytes], fine: Sequence[int] = (0,)) -> bytes:
        if done.returncode not in fine:
            raise ClientError(f"git has failed in {self._folder}: {done.stderr.decode(errors='replace').strip()}")
        return done.stdout


def composed(path: str) -> str:
    """Normalizes a path to NFC for comparison. macOS may list an accent as a separate character, where git does not."""
    return unicodedata.normalize("NFC", path)
