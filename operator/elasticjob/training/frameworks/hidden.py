"""The job's own folder inside a script's output folder. It has the records, and the checkpoints that we add."""

import functools
import os
import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from elasticjob.protocol.environment import HIDDEN_FOLDER, RUN_VARIABLE
from elasticjob.training.frameworks.patches import replaced
from elasticjob.training.storage.backends import Mounted, Remote, Storage, is_url

_LOGS = "runs/*/events.out.tfevents.*"
_OWN_FILE = re.compile(r"\.elasticjob|\.shared-[0-9a-f]{16}.*")


def location(output: str, suffix: str = "") -> str:
    """Returns the folder's path or URL. It has the job's run id, so a new job is never mistaken for an old one."""
    output = output if is_url(output) else str(Path(output).absolute())
    return f"{output.rstrip('/')}/{HIDDEN_FOLDER}/{os.environ[RUN_VARIABLE]}{suffix}"


def folder(output: str, suffix: str = "") -> Storage:
    return storage_at(location(output, suffix))


def storage_at(place: str) -> Storage:
    return Remote(place) if is_url(place) else Mounted(Path(place).absolute())


def hiding_own_files() -> AbstractContextManager[None]:
    """Keeps our files out of `os.listdir`, because many scripts refuse an output folder that is not empty.

    So it does with Trainer's TensorBoard logs while they are all that a folder has, since rank 0 may have begun those.
    """
    listdir = os.listdir

    @functools.wraps(listdir)
    def list_without_ours(path: Any = None) -> list[Any]:
        names = [name for name in listdir(path) if not _OWN_FILE.fullmatch(str(name))]
        has_only_logs = names == ["runs"] and isinstance(path, str | Path) and any(Path(path).glob(_LOGS))
        return [] if has_only_logs else names

    return replaced(os, listdir=list_without_ours)


def keep_own_files_off_the_hub() -> None:
    """Keeps the hidden folder out of uploads to the Hugging Face Hub. It has optimizer states and batches of data."""
    from huggingface_hub import utils

    getattr(utils, "DEFAULT_IGNORE_PATTERNS", []).extend([f"{HIDDEN_FOLDER}/*", f"*/{HIDDEN_FOLDER}/*"])
