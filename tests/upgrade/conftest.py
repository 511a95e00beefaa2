import os
import subprocess

import pytest

from tests.support.api import ROOT


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The files of the released commit, from git's history."""
    commit, folder = os.environ["RELEASE"], tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    if archive.returncode:
        pytest.fail(f"this clone lacks the commit {commit}; try `git fetch --unshallow`", pytrace=False)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder
