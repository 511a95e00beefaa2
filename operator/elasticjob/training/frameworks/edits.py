"""Finds out whether the user has edited a job between two starts.

A script may set its training up otherwise when it resumes, or draw other hyperparameters. Only after an edit is such a
difference taken for the user's.
"""

import os
import sys
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from elasticjob.protocol.environment import TRAINER_VARIABLE
from elasticjob.training.frameworks.callers import is_installed
from elasticjob.training.frameworks.variables import is_stamp
from elasticjob.training.model_state import digests

_CONFIGURATIONS = (".yaml", ".yml", ".json", ".toml", ".gin", ".ini", ".cfg")
_MOST_BYTES = 1 << 20  # of each file, since a JSON file may be a dataset


def read_program() -> dict[str, str]:
    """Returns digests of the container, the arguments, the configuration files among those, and the script's code."""
    arguments = [word for word in sys.argv[1:] if not is_stamp(word)]
    found = {"container": os.environ.get(TRAINER_VARIABLE, ""), "arguments": digests.of(arguments)}
    files = {f"argument {n}": word.rpartition("=")[2] for n, word in enumerate(arguments)}
    files = {name: path for name, path in files.items() if path.endswith(_CONFIGURATIONS)}
    for name, module in sys.modules.copy().items():
        if not is_installed(name.partition(".")[0]) and isinstance(file := getattr(module, "__file__", None), str):
            files[name] = file
    for name, path in files.items():
        with suppress(OSError), Path(path).open("rb") as opened:
            found[name] = f"{zlib.crc32(opened.read(_MOST_BYTES)):x}"
    return found


def is_edited(program: Mapping[str, str], recorded: Mapping[str, str]) -> bool:
    """Whether a part of the program has changed. A module that only one of the starts has imported does not count."""
    return any(recorded.get(name, digest) != digest for name, digest in program.items())
