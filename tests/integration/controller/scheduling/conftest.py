"""The operator with the chart's own rights, on an API server where each test installs the CRDs that it needs."""

from pathlib import Path

import pytest
import yaml

from tests.support import operators, servers
from tests.support.api import ROOT


@pytest.fixture(scope="package")
def api(tmp_path_factory):
    with servers.control_plane(tmp_path_factory.mktemp("control-plane")) as api:
        yield api


@pytest.fixture(scope="package", autouse=True)
def operator(api, tmp_path_factory):
    folder = tmp_path_factory.mktemp("operator")
    rights = api.helm("template", "elasticjob", ROOT / "charts/elasticjob", "--show-only=templates/rbac.yaml").stdout
    api.kubectl("apply", "-f", "-", stdin=rights)
    config = yaml.safe_load(Path(api.kubeconfig).read_text())
    config["users"][0]["user"]["token"] = api.kubectl("create", "token", "elasticjob").stdout.strip()
    (folder / "kubeconfig").write_text(yaml.safe_dump(config))
    with operators.running(folder / "kubeconfig", folder, timeouts={"missingKind": 0.5}) as operator:
        yield operator
