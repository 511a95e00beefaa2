import fcntl
import os
from pathlib import Path

import pytest

from tests.e2e.cluster import Cluster


@pytest.fixture
def cluster(request):
    if "SHARED_DIR" not in os.environ:  # so that no other cluster is ever touched
        pytest.fail("these tests need the local cluster: run `make e2e`, or source .cluster/env", pytrace=False)
    with Path(os.environ["SHARED_DIR"], "tests.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if request.node.get_closest_marker("xdist_group") else fcntl.LOCK_SH)
        cluster = Cluster(getattr(request, "param", "Managed"))
        with cluster.undo:
            yield cluster
