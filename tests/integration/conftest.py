import pytest

from tests.integration.agents import Stage
from tests.support import servers
from tests.support.api import ROOT


@pytest.fixture(scope="package")
def api(tmp_path_factory):
    with servers.control_plane(tmp_path_factory.mktemp("control-plane")) as api:
        api.kubectl("apply", "-f", ROOT / "crds")
        api.kubectl("wait", "crd/elasticjobs.elasticjob.dev", "--for=condition=Established")
        yield api


@pytest.fixture
def namespace(api):
    return api.create_namespace()


@pytest.fixture
def stage(tmp_path):
    stage = Stage(tmp_path)
    with stage.undo:
        yield stage
