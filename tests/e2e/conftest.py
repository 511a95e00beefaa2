import os

import pytest

from tests.e2e.cluster import Cluster


@pytest.fixture
def cluster():
    if "SHARED_DIR" not in os.environ:  # so that no other cluster is ever touched
        pytest.fail("these tests need the local cluster: run `make e2e`, or source .cluster/env", pytrace=False)
    cluster = Cluster()
    with cluster.undo:
        yield cluster
