"""Uploads what a framework's script has left in its output folders to the job's `checkpointUrl`."""

import os
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from elasticjob.protocol.environment import CHECKPOINT_URL_VARIABLE, HIDDEN_FOLDER

_BLOCK_BYTES = 8 << 20


def start(folders: Mapping[str, int], started_at: int, note_problem: Callable[[str], None]) -> Future[None]:
    """Uploads those folders from a thread. Each comes with the time from which its files count, in nanoseconds."""
    done = Future[None]()

    def upload_all() -> None:
        from elasticjob.training.storage.backends import Remote
        from elasticjob.training.storage.health import Health

        def upload(path: Path, name: str) -> None:
            with path.open("rb") as file, remote.writing(name) as target:
                shutil.copyfileobj(file, target, _BLOCK_BYTES)

        try:
            health = Health(remote := Remote(os.environ[CHECKPOINT_URL_VARIABLE], "checkpointUrl"))
            health.on_change = lambda: note_problem(health.problem)
            for path, name in files_to_upload(folders, started_at).items():
                health.persistently(partial(upload, path, name))
            done.set_result(None)
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=upload_all, name="elasticjob-outputs", daemon=True).start()
    return done


def files_to_upload(folders: Mapping[str, int], started_at: int) -> dict[Path, str]:
    """Returns the files, each with its name below the folders' common parent.

    Lightning's output folder is by default the working directory. That also has the code, the data and perhaps secrets,
    so only what the job has written counts there, and nothing that is hidden.
    """
    root, found = os.path.commonpath(list(folders)), {}
    for folder, since in folders.items():
        has_the_code = Path.cwd().is_relative_to(os.path.realpath(folder))
        for path in _walk(folder, (lambda name: name.startswith(".")) if has_the_code else HIDDEN_FOLDER.__eq__):
            # A download restores a file's time of modification, but not that of its last change.
            is_new = path.is_file() and not (has_the_code and path.stat().st_ctime_ns < started_at)
            if is_new and path.stat().st_mtime_ns >= since:
                found[path] = str(path.relative_to(root))
    return found


def _walk(folder: str, is_left_out: Callable[[str], bool]) -> Iterator[Path]:
    for place, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not is_left_out(name)]
        yield from (Path(place, name) for name in files if not is_left_out(name))
