import pytest

from tests.support import servers
from tests.support.agents import Stage


@pytest.fixture(scope="package")
def api(tmp_path_factory):
    with servers.control_plane(tmp_path_factory.mktemp("control-plane")) as api:
        yield api


@pytest.fixture
def namespace(api):
    return api.create_namespace()


@pytest.fixture
def stage(tmp_path):
    stage = Stage(tmp_path)
    with stage.undo:
        yield stage
