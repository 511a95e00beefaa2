import multiprocessing

import pytest


@pytest.fixture(autouse=True)
def _end_loader_workers():
    """A DataLoader that the garbage collector finds in a cycle waits 5 s for each worker that is still alive."""
    before = set(multiprocessing.active_children())
    yield
    for worker in set(multiprocessing.active_children()) - before:
        worker.terminate()
        worker.join()
