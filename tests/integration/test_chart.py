import json
import subprocess

import pytest
import yaml

from elasticjob.controller.etcd import manifests as etcd
from elasticjob.controller.settings import Settings
from tests.support.api import ROOT
from tests.support.scene import make_job
from tests.support.waiting import until

CHART = ROOT / "charts/elasticjob"
DIGEST = "sha256:" + "a" * 64


def render(api, *values):
    text = api.helm("template", "elasticjob", CHART, *(f"--set={value}" for value in values)).stdout
    documents = [document for document in yaml.load_all(text, yaml.CSafeLoader) if document]
    return {document["kind"]: document for document in reversed(documents)}  # the first of each kind


def operator_and_settings(api, *values):
    pod = render(api, *values)["Deployment"]["spec"]["template"]["spec"]
    (settings,) = (arg.partition("=")[2] for arg in pod["containers"][0]["args"] if arg.startswith("--settings="))
    return pod, Settings.model_validate_json(settings)


def test_the_charts_defaults_are_the_operators_own(api):
    _, settings = operator_and_settings(api)
    assert (settings.agent, settings.api_limit) == (Settings().agent, Settings().api_limit)
    assert (settings.removal_taints, settings.machine_start_seconds) == (Settings().removal_taints, 0)
    assert (settings.etcd.image, settings.etcd.resources) == (Settings().etcd.image, Settings().etcd.resources)


def test_by_default_jobs_get_policies_and_only_one_namespace_may_read_the_metrics(api):
    found, (pod, settings) = render(api), operator_and_settings(api)
    monitoring = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}
    (port,) = pod["containers"][0]["ports"]
    assert found["NetworkPolicy"]["spec"] == {
        "podSelector": found["Deployment"]["spec"]["selector"],
        "policyTypes": ["Ingress"],
        "ingress": [{"from": [monitoring], "ports": [{"port": port["name"]}]}],
    }
    assert settings.operator_peer["podSelector"] == found["Deployment"]["spec"]["selector"]
    assert "networkPolicy" not in yaml.safe_load((ROOT / "hack/values.yaml").read_text())


def test_the_metrics_are_open_to_the_chosen_namespaces_alone_and_to_nobody_if_there_are_none(api):
    chosen = render(api, "networkPolicy.metricsFrom[0].namespaceSelector.matchLabels.team=ops")["NetworkPolicy"]
    assert [rule["from"] for rule in chosen["spec"]["ingress"]] == [
        [{"namespaceSelector": {"matchLabels": {"team": "ops"}}}]
    ]
    text = api.helm("template", "elasticjob", CHART, "--set-json=networkPolicy.metricsFrom=[]").stdout
    (closed,) = (found for found in yaml.safe_load_all(text) if found and found["kind"] == "NetworkPolicy")
    assert (closed["spec"]["policyTypes"], closed["spec"].get("ingress")) == (["Ingress"], None)


def test_without_policies_the_operator_has_no_rights_to_them(api):
    off = "networkPolicy.enabled=false"
    assert "networkpolic" not in json.dumps(render(api, off)["ClusterRole"])
    assert ("NetworkPolicy" in render(api, off), operator_and_settings(api, off)[1].operator_peer) == (False, None)


def test_images_and_placement_follow_the_values(api):
    pod, settings = operator_and_settings(
        api,
        f"image.registry=example.com,image.digest={DIGEST},imagePullSecrets[0].name=ours",
        "etcd.image.registry=example.com/mirror,etcd.image.tag=20300101,etcd.imagePullSecrets[0].name=theirs",
        "etcd.nodeSelector.pool=steady,etcd.resources.limits.memory=1Gi",
    )
    assert pod["containers"][0]["image"] == settings.agent.image == f"example.com/elasticjob@{DIGEST}"
    assert pod["imagePullSecrets"] == [{"name": "ours"}]
    assert settings.etcd.image == "example.com/mirror/etcd:20300101"
    assert settings.etcd.pod_spec["imagePullSecrets"] == [{"name": "theirs"}]
    assert settings.etcd.pod_spec["nodeSelector"] == {"pool": "steady"}
    assert settings.etcd.resources["limits"]["memory"] == "1Gi"


def test_torchrun_can_keep_an_older_etcd_from_the_same_registry(api):
    values = "etcd.image.registry=example.com,etcd.image.tag=3.6.6-0,etcd.torchrunImage.tag=3.5.24-0"
    found = operator_and_settings(api, values)[1].etcd
    assert (found.image, found.torchrun_image) == ("example.com/etcd:3.6.6-0", "example.com/etcd:3.5.24-0")


@pytest.mark.parametrize("may_read", [False, True])
def test_with_a_list_of_namespaces_it_reads_nothing_cluster_wide_unless_it_is_told_to(api, may_read):
    values = f"watchNamespaces={{a}},userRoles.install=false,readClusterObjects={str(may_read).lower()}"
    assert ("ClusterRole" in render(api, values)) == may_read
    assert ("ValidatingAdmissionPolicy" in render(api, values, "crd.install=false")) == may_read
    assert bool(operator_and_settings(api, values)[1].removal_taints) == may_read


@pytest.mark.parametrize(("value", "named"), [("imag.tag=1", "imag"), ("etcd.image.digest=abc", "digest")])
def test_a_wrong_value_is_refused_by_name(api, value, named):
    result = api.helm("template", CHART, "--set", value, check=False)
    assert result.returncode
    assert named in result.stderr


def test_the_operator_meets_restricted_pod_security(api):
    namespace = api.create_namespace({"pod-security.kubernetes.io/enforce": "restricted"})
    spec = operator_and_settings(api)[0] | {"serviceAccountName": "default"}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "operator"}, "spec": spec}
    assert "created" in api.kubectl("create", "-n", namespace, "-f", "-", stdin=json.dumps(pod)).stdout


def test_the_operator_can_neither_list_secrets_nor_use_wildcards(api):
    rules = render(api)["ClusterRole"]["rules"]
    assert "*" not in json.dumps(rules)
    assert [rule["verbs"] for rule in rules if "secrets" in rule["resources"]] == [["get", "create", "delete"]]


def test_the_admission_policy_keeps_the_operator_to_a_jobs_own_objects(api, namespace):
    policy = api.helm("template", "elasticjob", CHART, "-n", namespace, "-s", "templates/admission-policy.yaml").stdout
    api.kubectl("apply", "-f", "-", stdin=policy)
    operator = (f"--as=system:serviceaccount:{namespace}:elasticjob", "--as-group=system:masters", "-n", namespace)
    job = make_job()
    job.metadata.namespace = namespace

    def refusal(*words, body=None):
        found = api.kubectl(*operator, *words, "--dry-run=server", stdin=json.dumps(body), check=False)
        return found.stderr if found.returncode else ""

    until(lambda: "controls" in refusal("create", "secret", "generic", "mine"), "the policy to take effect")
    secret, endpoints = etcd.secret(job, {"a": "b"}), etcd.endpoint_slice(job, "10.0.0.1")
    for own in (secret, endpoints, etcd.service(job)):
        assert refusal("create", "-f", "-", body=own) == ""

    api.kubectl("create", "secret", "generic", "theirs", "-n", namespace)
    adoption = json.dumps({"metadata": {"ownerReferences": secret["metadata"]["ownerReferences"]}})
    assert "controls" in refusal("patch", "secret", "theirs", "-p", adoption)
    assert "controls" in refusal("delete", "secret", "theirs")
    secret["metadata"]["annotations"] = {"kubernetes.io/service-account.name": "default"}
    assert "token" in refusal("create", "-f", "-", body=secret | {"type": "kubernetes.io/service-account-token"})
    endpoints["metadata"]["name"] = endpoints["metadata"]["labels"]["kubernetes.io/service-name"] = "web"
    assert "own Service" in refusal("create", "-f", "-", body=endpoints)


def test_the_optional_parts_select_the_operators_pods_and_hold_valid_content(api, tmp_path):
    options = [f"monitoring.{part}" for part in ("podMonitor", "alerts", "dashboard")]
    values = [*(f"{option}.enabled=true" for option in options), "monitoring.podMonitor.labels.release=ours"]
    found, (pod, settings) = render(api, *values), operator_and_settings(api, *values)
    selector, monitor = found["Deployment"]["spec"]["selector"], found["PodMonitor"]
    assert selector == monitor["spec"]["selector"] == found["NetworkPolicy"]["spec"]["podSelector"]
    assert selector == settings.operator_peer["podSelector"] == found["PodDisruptionBudget"]["spec"]["selector"]
    assert monitor["spec"]["podMetricsEndpoints"][0]["port"] == pod["containers"][0]["ports"][0]["name"]
    assert monitor["metadata"]["labels"]["release"] == "ours"
    assert json.loads(found["ConfigMap"]["data"]["elasticjob.json"])["panels"]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(found["PrometheusRule"]["spec"]))
    assert b"6 rules found" in subprocess.check_output(["promtool", "check", "rules", tmp_path / "rules.yaml"])
