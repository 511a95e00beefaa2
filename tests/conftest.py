import os

import pytest

# torch looks up the name of each address that it connects to. No test may depend on a name server, or call one.
os.environ["RES_OPTIONS"] = "attempts:0"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """With two processes, one runs the disruptive tests while the other runs those that need no cluster."""
    for item in items:
        if item.path.parent.name != "e2e":
            item.add_marker(pytest.mark.xdist_group("no-cluster"))
