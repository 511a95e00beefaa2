"""Loads the script once more, as the last node of the full size, for a job that begins on a single node.

Such a job has no other node to compare its script's set-up with. Each worker starts one more process, which goes as far
as the beginning of training, leaves an answer in a file, and exits.
"""

import json
import os
import pickle
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from elasticjob.protocol import environment as names
from elasticjob.training.errors import NeedsFullSize
from elasticjob.training.groups import messages

_ANSWER_VARIABLE = "ELASTICJOB_ANSWER"  # set for the added process: the file for its answer
_LEFT_OUT = (names.ROUND_VARIABLE, names.RECORDING_VARIABLE, "TORCHELASTIC_ERROR_FILE")
_POLL_SECONDS = 0.1
_LEAST_SECONDS, _LOADS = 300, 5  # it may wait for something that only a real rank 0 would do
_SHOWN_LINES = 30


class Start(NamedTuple):
    """How a worker began, before its script could change anything."""

    environment: dict[str, str]
    time: float  # on the monotonic clock


def is_this_one() -> bool:
    return _ANSWER_VARIABLE in os.environ


def answer(value: Any) -> NoReturn:
    """Ends the added process, without running the rest of its script."""
    Path(os.environ[_ANSWER_VARIABLE]).write_bytes(pickle.dumps(value))
    os._exit(0)


def ask(start: Start, full_size: int) -> list[Any]:
    """Returns the answers of the last node's ranks, or raises `NeedsFullSize`. It is a collective."""
    prefix = Path(start.environment[names.REPORTS_VARIABLE])
    folder, procs = prefix.with_name("last-node"), int(start.environment["LOCAL_WORLD_SIZE"])
    own, rank = folder / prefix.name, full_size - procs + int(start.environment["LOCAL_RANK"])
    if rank % procs == 0:
        print(f"elasticjob: The script loads once more, as rank {rank}, to compare.", file=sys.stderr, flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        with suppress(FileNotFoundError):
            shutil.copy(prefix.with_name(names.EXCHANGES_FILE), folder)
    messages.gather(None)
    variables = {name: value for name, value in start.environment.items() if name not in _LEFT_OUT}
    variables |= {name: str(value) for name, value in _variables(own, rank, procs, full_size).items()}
    directory, command = json.loads(prefix.with_suffix(names.COMMAND_SUFFIX).read_text())
    deadline = time.monotonic() + max(_LEAST_SECONDS, _LOADS * (time.monotonic() - start.time))
    with (
        own.with_suffix(".log").open("wb") as log,
        subprocess.Popen(command, cwd=directory, env=variables, stdout=log, stderr=log) as process,
    ):
        try:
            problem = _wait_for_all(process, Path(variables[_ANSWER_VARIABLE]), deadline)
        finally:
            process.kill()
    if problem:
        print(*own.with_suffix(".log").read_text(errors="replace").splitlines()[-_SHOWN_LINES:], sep="\n")
        raise NeedsFullSize(f"The script {problem} when it is loaded once more, as rank {rank}, to compare its data.")
    return list(map(pickle.loads, messages.gather_bytes(Path(variables[_ANSWER_VARIABLE]).read_bytes())))


def _variables(prefix: Path, rank: int, procs: int, full_size: int) -> dict[str, Any]:
    """Returns those of a worker that loads ahead of a round, with a folder of its own in place of the agent's."""
    return {
        **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), full_size),
        "GROUP_RANK": rank // procs,
        "GROUP_WORLD_SIZE": full_size // procs,
        "MASTER_PORT": 0,
        names.LOADING_VARIABLE: f"SameRun 0 {full_size} 0",
        names.REPORTS_VARIABLE: prefix,
        names.CHANNEL_VARIABLE: prefix.with_suffix(".socket"),
        _ANSWER_VARIABLE: prefix.with_suffix(".answer"),
    }


def _wait_for_all(process: subprocess.Popen[bytes], answered: Path, deadline: float) -> str:
    """Returns "" once all ranks' processes have answered, or else what the first that can't has done."""
    while True:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_SECONDS)
        if process.returncode is None:
            own = "does not get to its training" if time.monotonic() > deadline else None
        else:
            own = "" if answered.exists() else "ends before its training"
        if any(rows := messages.gather(own)) or None not in rows:
            return next(filter(None, rows), "")
