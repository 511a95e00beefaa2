import copy
import json
import re

import pytest

from elasticjob.api.status import Rendezvous, Worker
from elasticjob.controller.children import network, worker
from elasticjob.controller.etcd import manifests as etcd
from elasticjob.controller.failures import markers
from elasticjob.controller.objects import quantities
from elasticjob.controller.settings import AgentSettings, Etcd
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
    job.status.avoided_nodes, job.status.workers = list(avoided), [Worker(name="w")]
    return worker.pod(job, "w", "10.0.1.1", AgentSettings())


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


def test_a_pod_prefers_any_machine_to_an_avoided_one():
    rules = build(avoided=["n"])["spec"]["affinity"]["nodeAffinity"]
    elsewhere = {"matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": ["n"]}]}
    assert rules == {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": elsewhere}]}


def test_managed_adds_only_its_installer_and_wraps_the_command():
    spec, expected = build(template=TEMPLATE, launcher="Managed")["spec"], copy.deepcopy(TEMPLATE["spec"])
    assert spec["containers"][0]["command"] == ["/elasticjob/launch", *expected["containers"][0].pop("command")]
    assert contains(spec, expected)
    assert [container["image"] for container in spec["initContainers"]] == ["fetch", "agent:1"]
    assert spec["terminationGracePeriodSeconds"] == 90
    assert not {"PATH", "PYTHONPATH", "BASH_ENV"} & {variable["name"] for variable in spec["containers"][0]["env"]}


def test_a_pod_that_reserves_nothing_reserves_nothing_for_the_installer_either():
    assert build(launcher="Managed")["spec"]["initContainers"][0]["resources"] == {}


def test_a_faulty_machine_is_banned_by_its_marker_and_by_no_node_affinity_which_karpenter_would_refuse():
    required, own = "requiredDuringSchedulingIgnoredDuringExecution", {"topologyKey": "zone"}
    affinity = build(pod={"affinity": {"podAntiAffinity": {required: [own]}}}, faulty=["bad"])["spec"]["affinity"]
    kept, ban = affinity["podAntiAffinity"][required]
    mark = markers.pod(make_job(), "m", "bad", AgentSettings())
    assert (kept, ban["topologyKey"], mark["spec"]["nodeName"]) == (own, "kubernetes.io/hostname", "bad")
    assert contains(mark["metadata"]["labels"], ban["labelSelector"]["matchLabels"])
    assert required not in affinity["nodeAffinity"]


def test_no_pod_names_a_user_and_the_installer_follows_a_pod_that_asks_for_root():
    job = make_job()
    pods = [build(launcher="Managed"), etcd.pod(job, "e", Etcd()), markers.pod(job, "m", "bad", AgentSettings())]
    assert "runAsUser" not in json.dumps(pods)
    as_root = build(launcher="Managed", pod={"securityContext": {"runAsUser": 0}})
    assert [pod["spec"]["initContainers"][0]["securityContext"]["runAsNonRoot"] for pod in (pods[0], as_root)] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("launcher", "image", "has_v2", "may_be_moved"), [("Managed", "3.6", False, True), ("Torchrun", "3.5", True, False)]
)
def test_only_torchrun_needs_etcds_v2_api_and_keeps_its_machine_alive(launcher, image, has_v2, may_be_moved):
    pod = etcd.pod(make_job(launcher=launcher), "e", Etcd(image="3.6", torchrun_image="3.5"))
    (container,) = pod["spec"]["containers"]
    assert (container["image"], "--enable-v2" in container["command"]) == (image, has_v2)
    assert ("cluster-autoscaler.kubernetes.io/safe-to-evict" in pod["metadata"]["annotations"]) == may_be_moved


def test_on_the_hosts_network_etcd_admits_any_address_and_torchrun_gets_a_machine_for_each_pod():
    for pod, is_open in (({}, False), ({"hostNetwork": True}, True)):
        to_etcd = network.policy(make_job(pod=pod), {"podSelector": {}})["spec"]["ingress"][1]
        assert ("from" not in to_etcd, "affinity" in build(pod=pod)["spec"]) == (is_open, is_open)
        assert "affinity" not in build(pod=pod, launcher="Managed")["spec"]


@pytest.mark.parametrize(
    ("command", "args", "limits", "expected"),
    [
        ("torchrun --nproc-per-node=auto t.py", "", {"cpu": "2500m"}, "torchrun --nproc-per-node=3 t.py"),
        ("torchrun --nproc_per_node", "cpu t.py", {"cpu": 4, "nvidia.com/gpu": 1}, "torchrun --nproc_per_node 4 t.py"),
        ("torchrun --nproc-per-node=auto t.py", "", {"cpu": 4, "nvidia.com/gpu": 1}, None),
        ("torchrun --nproc-per-node=auto t.py", "", {}, None),
        ("torchrun t.py --nproc-per-node=auto", "", {"cpu": 4}, None),
    ],
)
def test_stock_torchrun_is_given_the_cpu_limit_where_it_would_count_cpus(command, args, limits, expected):
    container = {"command": command.split(), "args": args.split(), "resources": {"limits": limits}}
    trainer = build(container=container)["spec"]["containers"][0]
    assert " ".join(trainer["command"] + trainer["args"]) == (expected or command)


def asking(sidecar=False, **resources):
    return {"resources": resources} | ({"restartPolicy": "Always"} if sidecar else {})


@pytest.mark.parametrize(
    ("pod", "expected"),
    [
        ({"containers": [{}]}, {}),
        ({"containers": [asking(requests={"cpu": "250m"}, limits={"cpu": 8, "gpu": 5})]}, {"cpu": "0.5", "gpu": "10"}),
        ({"containers": [asking(limits={"memory": "1Ki"}), asking(requests={"memory": "1k"})]}, {"memory": "4048"}),
        ({"initContainers": [asking(limits={"cpu": 3})], "containers": [asking(limits={"cpu": 1})]}, {"cpu": "6"}),
        (
            {"initContainers": [asking(True, limits={"cpu": 3})], "containers": [asking(limits={"cpu": 1})]},
            {"cpu": "8"},
        ),
        (asking(requests={"cpu": 7}) | {"containers": [asking(limits={"cpu": 1})]}, {"cpu": "14"}),
    ],
)
def test_two_pods_ask_for_what_the_scheduler_would_count(pod, expected):
    assert quantities.requests_of(pod, 2) == expected


def test_the_jobs_variables_win_and_come_first_but_its_defaults_yield():
    own = [*TEMPLATE["spec"]["containers"][0]["env"], {"name": "PET_NNODES", "value": "1"}]
    env = build(container={"env": own})["spec"]["containers"][0]["env"]
    names, values = [v["name"] for v in env], {v["name"]: v.get("value") for v in env}
    assert len(names) == len(values)
    assert (values["PET_NNODES"], values["PET_MAX_RESTARTS"]) == ("2:3", "3")
    assert names.index("PET_NNODES") < names.index("A")


SIDECAR, AMBIENT, LINKERD = "sidecar.istio.io/inject", "istio.io/dataplane-mode", "linkerd.io/inject"


def mesh_settings(pod):
    labels, annotations = pod["metadata"]["labels"], pod["metadata"]["annotations"]
    return labels.get(SIDECAR), labels.get(AMBIENT), annotations.get(LINKERD)


@pytest.mark.parametrize(
    ("metadata", "settings"),
    [
        ({}, ("false", "none", "disabled")),
        ({"labels": {SIDECAR: "true"}}, ("true", "none", "disabled")),
        ({"annotations": {SIDECAR: "true"}}, (None, "none", "disabled")),
        ({"labels": {AMBIENT: "ambient"}}, ("false", "ambient", "disabled")),
        ({"annotations": {LINKERD: "enabled"}}, ("false", "none", "enabled")),
        ({"labels": {LINKERD: "disabled"}, "annotations": {AMBIENT: "none"}}, ("false", "none", "disabled")),
    ],
)
def test_workers_stay_out_of_meshes_unless_the_template_says_otherwise(metadata, settings):
    assert mesh_settings(build(template=TEMPLATE | {"metadata": metadata})) == settings


def test_etcd_stays_out_of_meshes_and_its_placement_is_the_charts():
    pod = etcd.pod(make_job(), "e", Etcd(pod_spec={"nodeSelector": {"pool": "steady"}}))
    assert mesh_settings(pod) == ("false", "none", "disabled")
    assert pod["spec"]["nodeSelector"] == {"pool": "steady"}


@pytest.mark.parametrize("name", ["a", "7b", "a.b.c", "x" * 63, "x" * 39 + ".y"])
def test_any_job_name_gives_children_valid_names(name):
    assert re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])", make_job(name=name).child_name("worker-99999999"))
