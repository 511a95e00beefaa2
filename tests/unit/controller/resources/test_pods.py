import copy
import re

import pytest

from elasticjob.api.status import Rendezvous
from elasticjob.controller.resources import etcd, worker
from elasticjob.controller.settings import Agent, Etcd
from tests.support.scene import make_job

TEMPLATE = {
    "metadata": {"labels": {"team": "a", "elasticjob.dev/role": "mine"}, "annotations": {"note": "b"}},
    "spec": {
        "initContainers": [{"name": "fetch", "image": "fetch"}],
        "containers": [
            {
                "name": "trainer",
                "image": "trainer",
                "command": ["torchrun", "train.py"],
                "env": [{"name": "A", "value": "$(PET_NNODES)"}, {"name": "PET_MAX_RESTARTS", "value": "3"}],
                "resources": {"limits": {"nvidia.com/gpu": 1}},
                "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm/"}],
            },
            {"name": "sidecar", "image": "sidecar"},
        ],
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "8Gi"}}],
        "hostAliases": [{"ip": "10.1.1.1", "hostnames": ["data"]}],
        "schedulerName": "mine",
    },
}


def build(avoided=(), faulty=(), **spec):
    job = make_job(**{"launcher": "Torchrun"} | spec)
    job.status.agent_image, job.status.faulty_nodes = "agent:1", list(faulty)
    job.status.rendezvous = Rendezvous(pod_name="etcd-0", revision="")
    job.status.avoided_nodes = list(avoided)
    return worker.pod(job, "w", "10.0.1.1", Agent())


def contains(whole, part):
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return all(any(contains(candidate, item) for candidate in whole) for item in part)
    return whole == part


def test_the_template_is_kept_as_written():
    template = copy.deepcopy(TEMPLATE)
    pod = build(template=template, avoided=["n"])
    assert template == TEMPLATE
    assert contains(pod["spec"], TEMPLATE["spec"])
    assert pod["spec"]["containers"][1] == TEMPLATE["spec"]["containers"][1]
    assert pod["spec"]["initContainers"] == TEMPLATE["spec"]["initContainers"]
    assert contains(
        pod["metadata"], {"labels": {"team": "a", "elasticjob.dev/role": "worker"}, "annotations": {"note": "b"}}
    )
    assert sum("shm" in mount["mountPath"] for mount in pod["spec"]["containers"][0]["volumeMounts"]) == 1


def test_managed_adds_only_its_installer_and_wraps_the_command():
    spec, expected = build(template=TEMPLATE, launcher="Managed")["spec"], copy.deepcopy(TEMPLATE["spec"])
    assert spec["containers"][0]["command"] == ["/elasticjob/launch", *expected["containers"][0].pop("command")]
    assert contains(spec, expected)
    assert [container["image"] for container in spec["initContainers"]] == ["fetch", "agent:1"]
    assert spec["terminationGracePeriodSeconds"] == 90
    assert not {"PATH", "PYTHONPATH", "BASH_ENV"} & {variable["name"] for variable in spec["containers"][0]["env"]}


def test_a_pod_that_reserves_nothing_reserves_nothing_for_the_installer_either():
    assert build(launcher="Managed")["spec"]["initContainers"][0]["resources"] == {}


def test_a_faulty_node_is_excluded_from_each_of_the_users_own_alternatives():
    terms = [{"matchExpressions": [{"key": key, "operator": "Exists"}]} for key in "ab"]
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    pod = build(pod={"affinity": {"nodeAffinity": {required: {"nodeSelectorTerms": terms}}}}, faulty=["bad"])
    excluded = {"matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": ["bad"]}]}
    assert pod["spec"]["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"] == [t | excluded for t in terms]


def test_the_jobs_variables_win_and_come_first_but_its_defaults_yield():
    own = [*TEMPLATE["spec"]["containers"][0]["env"], {"name": "PET_NNODES", "value": "1"}]
    env = build(container={"env": own})["spec"]["containers"][0]["env"]
    names, values = [v["name"] for v in env], {v["name"]: v.get("value") for v in env}
    assert len(names) == len(values)
    assert (values["PET_NNODES"], values["PET_MAX_RESTARTS"]) == ("2:3", "3")
    assert names.index("PET_NNODES") < names.index("A")


@pytest.mark.parametrize(
    ("metadata", "label"),
    [
        ({}, "false"),
        ({"labels": {"sidecar.istio.io/inject": "true"}}, "true"),
        ({"annotations": {"sidecar.istio.io/inject": "true"}}, None),
    ],
)
def test_istio_is_off_for_workers_unless_the_template_says_otherwise(metadata, label):
    assert (
        build(template=TEMPLATE | {"metadata": metadata})["metadata"]["labels"].get("sidecar.istio.io/inject") == label
    )


def test_istio_is_off_for_etcd_and_its_placement_is_the_charts():
    pod = etcd.pod(make_job(), "e", Etcd(pod_spec={"nodeSelector": {"pool": "steady"}}))
    assert pod["metadata"]["labels"]["sidecar.istio.io/inject"] == "false"
    assert pod["spec"]["nodeSelector"] == {"pool": "steady"}


@pytest.mark.parametrize("name", ["a", "7b", "a.b.c", "x" * 63, "x" * 39 + ".y"])
def test_any_job_name_gives_children_valid_names(name):
    assert re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])", make_job(name=name).child_name("worker-99999999"))
