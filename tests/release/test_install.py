"""A plain install, into an environment that has nothing else."""

import os
import subprocess
import sys

import pytest

from tests.support.api import ROOT


def test_it_has_only_what_the_command_uses_and_the_operator_names_its_extra(tmp_path):
    env = os.environ | {"RES_OPTIONS": ""}

    def run(program, *words):
        return subprocess.run([tmp_path / "bin" / program, *words], env=env, capture_output=True, text=True, check=True)

    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    run("pip", "install", ROOT)
    installed = {line.partition("==")[0] for line in run("pip", "list", "--format=freeze").stdout.split()}
    assert not installed & {"kopf", "kubernetes", "prometheus_client", "python-etcd", "torch"}
    commands = (
        run(program, "--help").stdout.partition("Commands:")[2] for program in ("elasticjob", "kubectl-elasticjob")
    )
    assert "rehearse" in (own := next(commands))
    assert own == next(commands)

    with pytest.raises(subprocess.CalledProcessError) as failure:
        run("elasticjob-operator", "--help")
    (line,) = failure.value.stderr.splitlines()
    assert "pip install 'elasticjob[operator]'" in line
