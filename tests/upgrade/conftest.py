import os
import subprocess

import pytest

from tests.support.api import ROOT

FIRST_RELEASE = "1eb1d0e5818e16687c21b41a69e4f927b2b3982a"


def files_of(commit, folder):
    """Unpacks a commit from git's history into the folder."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    if archive.returncode:
        pytest.fail(f"this clone lacks the commit {commit}; try `git fetch --unshallow`", pytrace=False)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    return files_of(os.environ["RELEASE"], tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="session")
def first_release(tmp_path_factory):
    return files_of(FIRST_RELEASE, tmp_path_factory.mktemp("first-release"))
