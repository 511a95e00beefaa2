"""A field that a user has misspelt is an error. One that a later release has stored is not."""

import pytest

from elasticjob.api.job import ElasticJob
from elasticjob.api.spec import Spec
from tests.support.api import manifest
from tests.support.scene import make_job

KNOWN = manifest()["spec"]
CODES = {"operator": "In", "values": [1]}
UNKNOWN = {
    "resize_polcy": {"resize_polcy": "Restart"},
    "scheduling.podgroup": {"scheduling": {"podgroup": "Volcano"}},
    "failure_policy.backof_limit": {"failure_policy": {"backof_limit": 1}},
    "rules.0.why": {"failurePolicy": {"rules": [{"action": "Count", "onExitCodes": CODES, "why": ""}]}},
    "onExitCodes.value": {"failurePolicy": {"rules": [{"action": "Count", "onExitCodes": CODES | {"value": 2}}]}},
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_a_spec_names_a_field_that_it_does_not_know(name):
    with pytest.raises(ValueError, match=name):
        Spec(**KNOWN, **UNKNOWN[name])


def test_so_does_a_changed_copy():
    assert Spec(**KNOWN).model_copy(update={"max_nodes": 9}).max_nodes == 9
    with pytest.raises(ValueError, match="Spec has no field resize_polcy"):
        Spec(**KNOWN).model_copy(update=UNKNOWN["resize_polcy"])


def test_every_model_within_a_spec_refuses_unknown_fields():
    models = [each for each in Spec.model_json_schema()["$defs"].values() if each["type"] == "object"]
    assert {model.get("additionalProperties") for model in models} == {False}


@pytest.mark.parametrize("name", UNKNOWN)
def test_a_stored_job_is_read_with_fields_that_are_not_known(name):
    body = make_job().to_json() | {"later": 1}
    body |= {"spec": KNOWN | UNKNOWN[name], "status": {"later": 1, "workers": [{"name": "w", "later": 1}]}}
    job = ElasticJob.model_validate(body)
    assert (job.spec.max_nodes, job.status.workers[0].name) == (3, "w")
