import json

import pytest

from elasticjob.controller.settings import Etcd
from hack.generate import crd
from hack.generate.files import ROOT, generated_files


@pytest.mark.parametrize(("path", "text"), generated_files().items(), ids=lambda value: value[:40])
def test_generated_files_have_not_drifted(path, text):
    assert (ROOT / path).read_text() == text, "run `make generate`"


def test_the_crd_fits_twice_into_kubectl_applys_annotation():
    assert len(json.dumps(crd.definition(), separators=(",", ":"))) < 262144 / 2


def test_the_local_cluster_stands_in_for_the_default_etcd_image():
    assert f"ETCD_IMAGE={Etcd().image}\n" in (ROOT / "hack/lib.sh").read_text()
