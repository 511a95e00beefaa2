import pytest

from elasticjob.controller.kube.client import RefusedError
from elasticjob.controller.objects import quantities
from tests.unit.controller.children.test_pods import build


@pytest.mark.parametrize(
    "cpu", ["1e400000", "1e-400000", "1e99999999999999999999", "8Ei", "0." + "1" * 99, "NaN", "-1"]
)
def test_a_quantity_outside_kubernetes_range_is_refused_by_name(cpu):
    trainer = {"command": ["torchrun", "--nproc-per-node=cpu", "t.py"], "resources": {"limits": {"cpu": cpu}}}
    with pytest.raises(RefusedError, match=f"resources have {cpu[:20]}"):
        quantities.requests_of({"containers": [trainer]}, 2)
    with pytest.raises(RefusedError, match="from 1n to 2"):
        build(container=trainer)


def test_the_ends_of_the_range_are_summed():
    limits = {"cpu": "1n", "memory": "7Ei", "none": "0e400000"}
    summed = quantities.requests_of({"containers": [{"resources": {"limits": limits}}]}, 2)
    assert summed == {"cpu": "0.000000002", "memory": str(14 * 2**60)}
