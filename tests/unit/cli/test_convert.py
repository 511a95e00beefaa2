import io
import json

import click
import pytest
import yaml
from click.testing import CliRunner

from elasticjob.cli.convert import documents, jobs
from elasticjob.cli.main import cli
from elasticjob.client.kubectl import Kubectl
from tests.support.api import ROOT
from tests.support.old_jobs import CASES, pytorchjob, replica, running, torchelastic

SAMPLE = (ROOT / "examples/migration/pytorchjob.yaml").read_text()


class EmptyCluster(Kubectl):
    def find(self, resource, name, namespace):
        return None


def convert(data, entrypoint=(), nodes=None):
    data = data if isinstance(data, bytes) else (data if isinstance(data, str) else json.dumps(data)).encode()
    return jobs.convert_all(documents.read(io.BytesIO(data)), entrypoint, EmptyCluster({}, print), nodes)


def cut_to(shape, whole):
    """The part of the whole that the shape speaks of."""
    if isinstance(shape, dict) and isinstance(whole, dict):
        return {name: cut_to(part, whole.get(name)) for name, part in shape.items()}
    if isinstance(shape, list) and len(shape) == len(whole or []):
        return [cut_to(*pair) for pair in zip(shape, whole, strict=True)]
    return whole


@pytest.mark.parametrize(("old", "expected", "topics"), CASES.values(), ids=CASES)
def test_each_shape_converts_with_one_warning_for_each_loss(old, expected, topics):
    (job,), warnings = convert(old)
    assert cut_to(expected, job["spec"]) == expected
    assert len(warnings) == len(topics), warnings
    assert all(topic in warning for topic, warning in zip(topics, warnings, strict=True)), warnings


def test_a_named_entry_point_becomes_the_command():
    (job,), warnings = convert(running(args=["--lr", "1"]), ["python", "/train.py"])
    container = job["spec"]["template"]["spec"]["containers"][0]
    assert (container["command"], container["args"], warnings) == (["python", "/train.py"], ["--lr", "1"], [])


def test_metrics_become_an_autoscaler_and_other_documents_pass_through():
    other = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "$NAME"}, "data": {"run": "echo $HOME"}}
    (passed, job, autoscaler), warnings = convert(f"{json.dumps(other)}\n---\n{SAMPLE}")
    assert [warning for warning in warnings if "ConfigMap" in warning and "variable $NAME" in warning] == warnings[:1]
    assert passed == other
    assert autoscaler["spec"] == {
        "scaleTargetRef": {"apiVersion": job["apiVersion"], "kind": "ElasticJob", "name": "reviews"},
        "minReplicas": 1,
        "maxReplicas": 4,
        "metrics": yaml.safe_load(SAMPLE)["spec"]["elasticPolicy"]["metrics"],
    }


def exported():
    body = yaml.safe_load(SAMPLE) | {"status": {"conditions": []}}
    applied = {"kubectl.kubernetes.io/last-applied-configuration": "{}"}
    body["metadata"] |= {"uid": "u", "resourceVersion": "1", "managedFields": [{}], "annotations": applied}
    body["spec"]["runPolicy"] |= {"cleanPodPolicy": "None", "suspend": False}
    template = body["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]
    template["metadata"] = {"creationTimestamp": None}
    template["spec"]["containers"][0] |= {
        "resources": {},
        "ports": [{"name": "pytorchjob-port", "containerPort": 23456}],
    }
    return body


SAVED = {
    "CRLF": SAMPLE.replace("\n", "\r\n"),
    "a BOM": SAMPLE.encode("utf-8-sig"),
    "UTF-16": SAMPLE.encode("utf-16"),
    "empty documents": f"---\n# nothing\n---\n{SAMPLE}---\n...\n",
    "anchors": SAMPLE.replace("minReplicas: 1", "<<: {minReplicas: &one 1}").replace("PerNode: 1", "PerNode: *one"),
    "a quoted number": SAMPLE.replace("replicas: 2", 'replicas: "2"'),
    "a whole number with a point": SAMPLE.replace("replicas: 2", "replicas: 2.0"),
    "a tab before a comment": SAMPLE.replace("replicas: 2", "replicas:\t2\t# two"),
    "JSON with tabs": json.dumps(yaml.safe_load(SAMPLE), indent="\t").encode("utf-8-sig"),
    "an export": yaml.safe_dump(exported()),
    "a List": {"apiVersion": "v1", "kind": "List", "items": [exported()]},
}


@pytest.mark.parametrize("data", SAVED.values(), ids=SAVED)
def test_a_file_gives_the_same_however_it_was_saved(data):
    assert convert(data) == convert(SAMPLE)


def test_text_that_only_looks_like_a_number_stays_text_on_the_way_in_and_out():
    text = SAMPLE.replace("- name: pytorch", "- name: pytorch\n              args: [1:4, 2030-01-01, '1e-3', 'y']")
    result = CliRunner().invoke(cli, ["convert", "-f", "-", "-n", "team"], input=text)
    assert all(quoted in result.stdout for quoted in ("'1:4'", "'2030-01-01'", '"1e-3"', '"y"', "namespace: team"))
    assert "warning: PyTorchJob reviews: spec.elasticPolicy.rdzvBackend is dropped" in result.stderr


BOMB = "kind: A\n0: &0 [x, x]\n" + "".join(
    f"{n + 1}: &{n + 1} [*{n}, *{n}, *{n}, *{n}, {'x' * 999}]\n" for n in range(40)
)
REFUSED = {
    "spec.pytorchReplicaSpecs.Worker.replicas has the unexpanded variable $N": SAMPLE.replace(
        "replicas: 2", "replicas: $N"
    ),
    "image has the unexpanded variable ${IMAGE}": SAMPLE.replace("localhost/trainer", "${IMAGE}"),
    "line 6 has the unexpanded variable ${QUEUE}": SAMPLE.replace("research", "${QUEUE}"),
    "line 5 is a template": SAMPLE.replace("reviews", "{{ .Release.Name }}"),
    "line 1 is a Markdown fence": f"```yaml\n{SAMPLE}```",
    "line 2 is a // comment": '{\n  // the job\n  "kind": "PyTorchJob"\n}',
    "line 5 is indented with a tab": SAMPLE.replace("  name: reviews", "\tname: reviews").encode("utf-16"),
    "line 2 has a no-break space": SAMPLE.replace("apiVersion: k", "apiVersion:\xa0k"),
    "larger than 4 MiB": SAMPLE + "#" * documents.MAX_BYTES,
    "anchors expand it": BOMB,
    "Circular reference": "kind: &a [*a]",
    "name is there twice": SAMPLE.replace("name: reviews", "name: a\n  name: b"),
    "not YAML or JSON in UTF-8": b"kind: \xe9",
    "but nothing": "",
    "but batch/v1 Job": {"apiVersion": "batch/v1", "kind": "Job"},
    "document 1 has no kind": "just words",
    "replicas must be a whole number, not 'two'": pytorchjob(replica("two")),
    "has neither Worker nor Master": pytorchjob(pytorchReplicaSpecs={}),
    "containers[0].image is missing": running(["torchrun"], image=None),
    "minReplicas is 3, which is above maxReplicas, 2": torchelastic(minReplicas=3, maxReplicas=2),
    "maxNodes: 5000": torchelastic(maxReplicas=5000),
    "metadata.name must be up to 63": pytorchjob(metadata={"name": "x" * 64}),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_file_is_refused_with_its_cause(cause):
    with pytest.raises(click.ClickException) as raised:
        convert(REFUSED[cause])
    assert cause in raised.value.message
