"""Runs `elasticjob rehearse` as a user does, and finds the processes that it has started."""

import json
import os
import re
import subprocess
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

from tests.support.processes import with_variable

SCRIPT = Path(__file__).with_name("script.py")


@contextmanager
def started(*words, **variables):
    """Gives the process, and a function that lists all that stem from it. Neither etcd nor kubectl is in reach."""
    mark = uuid.uuid4().hex
    env = os.environ | {"PATH": "/usr/bin:/bin", "REHEARSAL": mark} | variables
    command = [Path(sys.executable).with_name("elasticjob"), "rehearse", *map(str, words)]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process, lambda: with_variable(f"REHEARSAL={mark}")
        finally:
            process.kill()


def rehearse(*words, **variables):
    """The exit code, and the result."""
    with started("-o", "json", *words, **variables) as (process, processes):
        output, progress = process.communicate()
        assert output, progress
        assert all(re.match(r" *\d+ s  ", line) for line in progress.splitlines()), progress
        assert not processes()
    return process.returncode, json.loads(output)


def verdicts(result, kind):
    """The messages of the findings with that verdict, by their checks."""
    return {found["check"]: found["message"] for found in result["findings"] if found.get("verdict") == kind}
