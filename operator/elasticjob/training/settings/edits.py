"""Finds out whether the user has edited a job between two starts.

A script may set its training up otherwise when it resumes, or draw other hyperparameters. Only after an edit is such a
difference taken for the user's.
"""

import itertools
import os
import sys
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from elasticjob.protocol.environment import TRAINER_VARIABLE
from elasticjob.training.callers import is_installed
from elasticjob.training.model_state import digests
from elasticjob.training.settings.stamps import is_stamp

_CONFIGURATIONS = (".yaml", ".yml", ".json", ".toml", ".gin", ".ini", ".cfg")
_FOLDERS = ("conf", "config", "configs")  # as Hydra's are usually named
_MOST_FILES, _MOST_BYTES = 1000, 1 << 20  # a JSON file may be a dataset


def read_program() -> dict[str, str]:
    """Returns digests of the container, the arguments, the configuration files and the script's code."""
    arguments = digests.of([word for word in sys.argv[1:] if not is_stamp(word)])
    found = {"the container": os.environ.get(TRAINER_VARIABLE, ""), "the arguments": arguments}
    files = [Path(word.rpartition("=")[2]) for word in sys.argv[1:] if word.endswith(_CONFIGURATIONS)]
    for name, module in sys.modules.copy().items():
        is_the_scripts = not is_installed(name.partition(".")[0]) and name != "sitecustomize"  # that is the agent's
        if is_the_scripts and isinstance(file := getattr(module, "__file__", None), str):
            files.append(Path(file))
    folders = [place / name for place in (Path(), *Path(sys.argv[0]).parents[:2]) for name in _FOLDERS]
    inside = (Path(root, name) for folder in folders for root, _, names in os.walk(folder) for name in names)
    files += [file for file in itertools.islice(inside, _MOST_FILES) if file.suffix in _CONFIGURATIONS]
    for file in files:
        with suppress(OSError), file.open("rb") as opened:
            found[str(file)] = f"{zlib.crc32(opened.read(_MOST_BYTES)):x}"
    return found


def edited_part(program: Mapping[str, str], recorded: Mapping[str, str]) -> str | None:
    """Returns a part of the program that has changed. A file that only one of the starts has does not count."""
    return next((name for name, digest in program.items() if recorded.get(name, digest) != digest), None)
