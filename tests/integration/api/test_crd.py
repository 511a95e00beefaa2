"""What the API server accepts and refuses, as seen through kubectl."""

import json
import re

import pytest

from tests.support.api import Job, manifest


def refusal(api, namespace, body):
    result = api.kubectl("apply", "-n", namespace, "-f", "-", stdin=json.dumps(body), check=False)
    assert result.returncode, "it was accepted"
    return result.stderr


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (manifest(minNodes=4), "minNodes must not exceed maxNodes"),
        (manifest(minNodes=0), "spec.minNodes in body should be greater than or equal to 1"),
        (manifest(maxNodes=10**6), "spec.maxNodes in body should be less than or equal to 2048"),
        (manifest(maxNodes=None), "spec.maxNodes: Required value"),
        (manifest(replicas=1), "replicas must be between minNodes and maxNodes"),
        (manifest(launcher="Horovod"), "spec.launcher: Unsupported value"),
        (manifest(heartbeatTimeoutSeconds=1), "spec.heartbeatTimeoutSeconds"),
        (manifest(pod={"containers": []}), "spec.template.spec.containers in body should have at least 1 items"),
        (manifest(template={}), "spec.template.spec: Required value"),
        (manifest(container={"image": None}), "spec.template.spec.containers[0].image: Required value"),
        (manifest(maxNode=3), 'unknown field "spec.maxNode"'),
        (manifest(failurePolicy={"backofLimit": 1}), 'unknown field "spec.failurePolicy.backofLimit"'),
        (manifest(container={"comand": ["x"]}), 'unknown field "spec.template.spec.containers[0].comand"'),
        (manifest(container={"env": [{"name": "A", "value": 1}]}), "env[0].value in body must be of type string"),
        (manifest(container={"command": None}), "the first container needs a command"),
        (manifest(allowedNodes=[2, 4]), "allowedNodes must all be between minNodes and maxNodes"),
        (manifest(allowedNodes=[3], replicas=2), "replicas must be at least the smallest of allowedNodes"),
        (manifest(failurePolicy={"rules": [{"action": "Retry"}]}), "rules[0].action: Unsupported value"),
        (manifest(launcher="Torchrun", warmStart=True), "warmStart needs the Managed launcher"),
        (manifest(launcher="Torchrun", failurePolicy={"rules": []}), "rules needs the Managed launcher"),
        (manifest(launcher="Torchrun", resizePolicy="InPlace"), "resizePolicy InPlace needs the Managed launcher"),
        (manifest("x" * 64), "metadata.name must be at most 63 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_manifest_is_refused_naming_the_field(api, body, complaint):
    assert complaint in refusal(api, "default", body)


def test_defaults_are_filled_in_and_quantities_kept_as_written(api, namespace):
    resources = {"limits": {"nvidia.com/gpu": 1, "cpu": 0.5, "memory": "1Gi"}}
    spec = api.get(Job(api, namespace, manifest(container={"resources": resources})).path)["spec"]
    assert spec["template"]["spec"]["containers"][0]["resources"] == resources
    assert spec["failurePolicy"] == {"backoffLimit": 6, "resetAfterSeconds": 3600, "joinTimeoutSeconds": 600}
    assert (spec["heartbeatTimeoutSeconds"], spec["suspend"], spec.get("replicas")) == (10, False, None)


def test_a_job_that_no_operator_has_seen_is_behind_its_generation(api, namespace):
    body = api.get(Job(api, namespace, manifest()).path)
    assert body["status"]["observedGeneration"] < body["metadata"]["generation"]


@pytest.mark.parametrize(
    "pod", [{"workloadRef": {"name": "sweep", "podGroup": "workers"}}, {"schedulingGroup": {"podGroupName": "workers"}}]
)
def test_the_pod_fields_of_later_kubernetes_releases_are_kept(api, namespace, pod):
    assert api.get(Job(api, namespace, manifest(pod=pod)).path)["spec"]["template"]["spec"].items() >= pod.items()


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"container": {"image": "other"}}, "template"),
        ({"container": {"resources": {"limits": {"cpu": 2}}}}, "template"),
        ({"procsPerNode": 2}, "procsPerNode"),
        ({"heartbeatTimeoutSeconds": 20}, "heartbeatTimeoutSeconds"),
        ({"scheduling": {"surplusPriorityClassName": "low"}}, "scheduling"),
        ({"minNodes": 1}, "minNodes"),
        ({"maxNodes": 9}, "maxNodes"),
    ],
)
def test_what_pods_have_baked_in_changes_only_while_suspended(api, namespace, change, field):
    original = {"launcher": "Torchrun", "container": {"resources": {"limits": {"cpu": 1}}}}
    job, changed = Job(api, namespace, manifest(**original)), manifest(**original | change)
    assert re.search(rf"{field}\S* can only be changed while the job is suspended", refusal(api, namespace, changed))
    job.edit(suspend=True)
    job.edit(**changed["spec"], suspend=False)
    assert api.get(job.path)["spec"][field] == changed["spec"][field]


def test_managed_is_the_default_for_life_and_its_bounds_can_be_edited(api, namespace):
    job = Job(api, namespace, manifest())
    job.edit(minNodes=1, maxNodes=9, suspend=False)
    assert api.get(job.path)["spec"]["launcher"] == "Managed"
    assert "launcher cannot be changed" in refusal(api, namespace, manifest(launcher="Torchrun", suspend=True))


def test_a_job_that_resizes_in_place_keeps_its_policy_and_its_full_size(api, namespace):
    job = Job(api, namespace, manifest(resizePolicy="InPlace"))
    api.patch(f"{job.path}/status", {"status": {"fullNodes": 3}})
    for nodes in (2, 3):
        job.edit(maxNodes=nodes)
    assert "cannot exceed status.fullNodes" in refusal(api, namespace, manifest(resizePolicy="InPlace", maxNodes=4))
    assert "resizePolicy cannot be changed" in refusal(api, namespace, manifest(resizePolicy="Restart"))
    Job(api, namespace, manifest("other")).edit(resizePolicy="Restart")


def test_under_auto_the_full_size_binds_only_a_frameworks_job(api, namespace):
    job = Job(api, namespace, manifest())
    status = {"fullNodes": 3, "resizeMode": "Auto", "startTime": "2030-01-01T00:00:00Z"}
    api.patch(f"{job.path}/status", {"status": status})
    job.edit(maxNodes=5, resizePolicy="Auto")
    api.patch(f"{job.path}/status", {"status": {"resizeMode": "SameRun"}})
    assert "cannot exceed status.fullNodes" in refusal(api, namespace, manifest(maxNodes=6))
    assert "resizePolicy cannot be changed" in refusal(api, namespace, manifest(resizePolicy="Restart"))
    job.edit(maxNodes=3)
    api.patch(f"{job.path}/status", {"status": {"resizeMode": "Held"}})
    assert "the job is held at that size" in refusal(api, namespace, manifest(maxNodes=2))


def test_a_job_that_began_without_a_mode_cannot_be_given_auto(api, namespace):
    job = Job(api, namespace, manifest())
    api.patch(f"{job.path}/status", {"status": {"startTime": "2030-01-01T00:00:00Z"}})
    assert "resizePolicy cannot be changed" in refusal(api, namespace, manifest(resizePolicy="Auto"))
    job.edit(resizePolicy="Restart", maxNodes=5)


def test_kubectl_scale_works_within_the_bounds(api, namespace):
    job = Job(api, namespace, manifest())
    api.kubectl("scale", "-n", namespace, "ej/job", "--replicas=2")
    assert api.get(f"{job.path}/scale")["spec"] == {"replicas": 2}
    refused = api.kubectl("scale", "-n", namespace, "ej/job", "--replicas=4", check=False)
    assert "replicas must be between minNodes and maxNodes" in refused.stderr


def test_kubectl_explains_the_fields_and_prints_the_columns(api, namespace):
    Job(api, namespace, manifest())
    assert "preempted node does not count" in " ".join(api.kubectl("explain", "ej.spec.failurePolicy").stdout.split())
    assert api.kubectl("get", "ej", "-n", namespace).stdout.split()[:4] == ["NAME", "STATE", "NODES", "MIN"]
