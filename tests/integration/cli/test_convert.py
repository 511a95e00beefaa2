"""`convert` for TrainJobs, against a real API server."""

import json

import pytest
import yaml
from click.testing import CliRunner

from elasticjob.cli.main import cli
from tests.support.train_jobs import CASES, runtime, step, trainjob


def definition(kind, scope):
    plural, schema = f"{kind.lower()}s", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1alpha1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    spec = {"group": "trainer.kubeflow.org", "scope": scope, "names": {"kind": kind, "plural": plural}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.trainer.kubeflow.org"},
        "spec": spec | {"versions": [version]},
    }


def stream(*documents):
    return "\n---\n".join(map(json.dumps, documents))


@pytest.fixture
def convert(api, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # for kubectl's cache
    words = ["convert", "--kubeconfig", api.kubeconfig, "-f", "-"]
    return lambda documents, *flags: CliRunner().invoke(cli, [*words, *flags], input=stream(*documents))


def test_the_api_server_accepts_each_converted_trainjob(api, namespace, convert):
    documents = []
    for number, (job, base, _, _) in enumerate(CASES.values()):
        name = {"name": f"job{number}"}
        documents.append(job | {"metadata": job["metadata"] | name, "spec": job["spec"] | {"runtimeRef": name}})
        documents.append(base | {"metadata": base["metadata"] | name})
    converted = convert(documents, "--nodes=1:2").stdout
    accepted = api.kubectl("create", "-n", namespace, "--dry-run=server", "-f", "-", stdin=converted).stdout
    assert accepted.count("elasticjob.elasticjob.dev/") == len(CASES)
    assert accepted.count("persistentvolumeclaim/") == 1


def test_a_runtime_that_the_input_lacks_comes_from_the_cluster(api, namespace, convert):
    def image_of(job, *flags):
        return yaml.safe_load(convert([job], *flags).stdout)["spec"]["template"]["spec"]["containers"][0]["image"]

    def having(image, **fields):
        return runtime(step(container={"image": image}), **fields)

    without_kubeflow = convert([trainjob()]).stderr
    assert "ClusterTrainingRuntime base, which is not in the input" in without_kubeflow
    assert 'resource type "clustertrainingruntimes"' in without_kubeflow

    definitions = stream(definition("ClusterTrainingRuntime", "Cluster"), definition("TrainingRuntime", "Namespaced"))
    api.kubectl("create", "-f", "-", stdin=definitions)
    api.kubectl("wait", "--for=condition=Established", "-f", "-", stdin=definitions)
    owner = {"apiVersion": trainjob()["apiVersion"], "kind": "TrainJob", "name": "job", "uid": "1"}
    snapshot = {"apiVersion": "v1", "kind": "ConfigMap", "data": {"runtime": yaml.safe_dump(having("as-it-ran"))}}
    snapshot["metadata"] = {"name": "job-runtime-snapshot", "ownerReferences": [owner]}
    objects = stream(having("shared"), having("own", kind="TrainingRuntime"), snapshot)
    api.kubectl("create", "-n", namespace, "-f", "-", stdin=objects)

    own = {"runtimeRef": {"name": "base", "kind": "TrainingRuntime"}}
    assert image_of(trainjob(metadata={"namespace": namespace, "uid": "2"})) == "shared"
    assert image_of(trainjob(metadata={"namespace": namespace, "uid": "1"})) == "as-it-ran"
    assert image_of(trainjob(spec=own, metadata={"namespace": namespace}), "-n", "other") == "own"
    missing = convert([trainjob(spec=own)], "-n", "other").stderr
    assert "TrainingRuntime base, which is not in the input or in the namespace other" in missing
