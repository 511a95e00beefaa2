"""Our side of the contracts with Volcano and with the scheduler plugins."""

from elasticjob.controller.kube.client import path
from tests.integration.controller.scheduling import kinds
from tests.support.api import Job, manifest

VOLCANO, PLUGINS = "scheduling.volcano.sh/v1beta1", "scheduling.x-k8s.io/v1alpha1"
GPUS = {"resources": {"requests": {"cpu": "1500m"}, "limits": {"nvidia.com/gpu": 8}}}


def groups(job, api_version):
    found = job.api.get(path("podgroups", job.namespace, version=api_version))["items"]
    return {group["metadata"]["name"]: group["spec"] for group in found}


def until_size(job, api_version, size):
    job.until(lambda: [spec["minMember"] for spec in groups(job, api_version).values()] == [size], f"a group of {size}")
    return groups(job, api_version).popitem()


def test_volcano_gets_a_group_for_the_minimum_that_follows_every_edit(api, namespace):
    body = manifest(container=GPUS, maxNodes=4, scheduling={"podGroup": "Volcano"})
    body["spec"]["template"]["metadata"] = {"annotations": {"scheduling.volcano.sh/queue-name": "research"}}
    job = Job(api, namespace, body)
    assert VOLCANO in job.until_condition("Stalled", reason="PodGroupUnavailable")["message"]
    Job(api, namespace, manifest("other")).until_it_has_pods(3)
    assert not job.children("pods", "worker")

    kinds.install(api, VOLCANO, "PodGroup", "podgroups")
    job.until_it_has_pods(4)
    name, spec = until_size(job, VOLCANO, 2)
    assert spec == {"minMember": 2, "minResources": {"cpu": "3", "nvidia.com/gpu": "16"}, "queue": "research"}
    for pod in job.children("pods", "worker").values():
        assert pod["metadata"]["annotations"]["scheduling.k8s.io/group-name"] == name
        assert pod["spec"]["schedulerName"] == "volcano"

    job.edit(allowedNodes=[3, 4])
    assert until_size(job, VOLCANO, 3)[1]["minResources"]["nvidia.com/gpu"] == "24"
    api.send("DELETE", path("podgroups", namespace, name, VOLCANO))
    until_size(job, VOLCANO, 3)
    refused = api.kubectl(
        "patch", "ej/job", "-n", namespace, "--type=merge", '--patch={"spec": {"scheduling": null}}', check=False
    )
    assert "podGroup can only be changed while the job is suspended" in refused.stderr

    job.edit(suspend=True, scheduling={"podGroup": None})
    job.until(lambda: not groups(job, VOLCANO) and "podGroup" not in job.status, "the group to go")
    job.edit(suspend=False)
    job.until_it_has_pods(4)
    assert {pod["spec"]["schedulerName"] for pod in job.children("pods").values()} == {"default-scheduler"}


def test_the_scheduler_plugins_group_leaves_out_surplus_pods_and_never_waits_for_more_than_it_has(api, namespace):
    kinds.install(api, PLUGINS, "PodGroup", "podgroups")
    api.kubectl("create", "priorityclass", "low", "--value=-5")
    scheduling = {"podGroup": "SchedulerPlugins", "surplusPriorityClassName": "low"}
    with kinds.forbidden(api, "podgroups", "create"):
        job = Job(api, namespace, manifest(maxNodes=4, scheduling=scheduling, pod={"schedulerName": "own"}))
        assert 'cannot create resource "podgroups"' in job.until_condition("Stalled")["message"]
    job.until_it_has_pods(4)
    name, _ = until_size(job, PLUGINS, 2)
    pods = job.children("pods", "worker").values()
    assert [pod["metadata"]["labels"].get("scheduling.x-k8s.io/pod-group") for pod in pods] == [name, name, None, None]
    assert {pod["spec"]["schedulerName"] for pod in pods} == {"own"}

    job.edit(minNodes=4)  # the surplus pods are replaced one at a time, as each joins
    job.until(lambda: job.status["observedGeneration"] == 2, "an answer")
    job.holds(lambda: groups(job, PLUGINS)[name]["minMember"] == 2, "the group to stay as it is", 1)
    job.edit(activeDeadlineSeconds=1)
    job.until(lambda: not groups(job, PLUGINS), "the group of the failed job to go")
