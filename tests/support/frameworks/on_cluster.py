"""Runs a framework's script on the local cluster, watched and paced from outside."""

import os
import shutil

from tests.support.frameworks.same_run import OBSERVER, SCRIPTS


def run(cluster, script, *arguments, pace=0, variables=None, **spec):
    """Folders of this machine stand in for an image with the frameworks."""
    env = {"OBSERVED": "/shared", "PYTHONPATH": "/shared/observer:/frameworks", "OMP_NUM_THREADS": 1} | (
        variables or {}
    )

    def prepare(folder):
        shutil.copytree(OBSERVER, folder / "observer")
        shutil.copy(SCRIPTS / "notes.py", folder)
        (folder / "pace").write_text(str(pace))

    return cluster.run(
        script=script,
        command=["torchrun", "/shared/train.py", *arguments],
        container={"env": [{"name": name, "value": str(value)} for name, value in env.items()]},
        mounts={"frameworks": os.environ["FRAMEWORKS"]},
        prepare=prepare,
        **spec,
    )
