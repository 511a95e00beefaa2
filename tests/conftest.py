import fcntl
import functools
import gc
import os
from pathlib import Path

import pytest

from tests.e2e.cluster import Cluster, disruptive

pytest.register_assert_rewrite("tests.support.frameworks.same_run", "tests.support.jobs.promises")

# torch looks up the name of each address that it connects to. No test may depend on a name server, or call one.
os.environ["RES_OPTIONS"] = "attempts:0"
gc.set_threshold(50_000)  # with torch imported, the default spends a fifth of the time in collections

LIGHT = ("tests/unit/", "tests/integration/controller/scheduling/")
SHARED_OUT = (
    "tests/integration/with_packages/",
    "tests/integration/training/",
    "tests/integration/gpus/",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Most tests that need no cluster stay in one process, which runs them beside the disruptive ones.

    The third process would only wait for the cluster meanwhile, so it gets the light ones. The rest are left to the
    processes that have finished with the cluster, or the first would run on alone for minutes.
    """
    for item in items:
        if "cluster" not in item.fixturenames and not item.nodeid.startswith(SHARED_OUT):
            item.add_marker(pytest.mark.xdist_group("light" if item.nodeid.startswith(LIGHT) else "no-cluster"))


@functools.cache
def cluster_lock():
    return Path(os.environ["SHARED_DIR"], "tests.lock").open("w")


def is_disruptive(item):
    return item is not None and disruptive.mark in item.iter_markers()


@pytest.fixture
def cluster(request):
    """Ordinary tests share the cluster, and a disruptive one has it alone."""
    if "SHARED_DIR" not in os.environ:  # so that no other cluster is ever touched
        pytest.fail("these tests need the local cluster: run `make e2e`, or source .cluster/env", pytrace=False)
    fcntl.flock(cluster_lock(), fcntl.LOCK_EX if is_disruptive(request.node) else fcntl.LOCK_SH)
    cluster = Cluster(getattr(request, "param", "Managed"))
    with cluster.undo:
        yield cluster


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """The disruptive tests keep the lock from one to the next, or the others would push them to the end of the run."""
    try:
        return (yield)
    finally:
        if cluster_lock.cache_info().currsize and not (is_disruptive(item) and is_disruptive(nextitem)):
            fcntl.flock(cluster_lock(), fcntl.LOCK_UN)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A failed assertion about a job seldom says why, and its cluster is gone by the time that somebody asks."""
    report = yield
    if report.failed and call.when == "call" and "cluster" in item.funcargs:
        report.sections += [(f"The job {job.path}", job.explain()) for job in item.funcargs["cluster"].jobs]
    return report
