"""A plain install, into an environment that has nothing else."""

import os
import subprocess
import sys

from tests.support.api import ROOT


def test_it_has_only_what_the_command_uses_and_the_operator_still_runs_from_it(tmp_path):
    env = os.environ | {"RES_OPTIONS": "", "XDG_CACHE_HOME": str(tmp_path / "cache")}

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

    first, second = run("elasticjob-operator", "--help"), run("elasticjob-operator", "--help")
    assert "Installing the operator's dependencies" in first.stderr
    assert ("--kubeconfig" in first.stdout, second.stdout, second.stderr) == (True, first.stdout, "")
