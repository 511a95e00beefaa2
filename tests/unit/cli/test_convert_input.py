"""What `convert` makes of unquoted scalars, of fields of the wrong kind, and of files beyond its limits."""

import json
from contextlib import suppress

import click
import pytest
import yaml
from click.testing import CliRunner

from elasticjob.cli.main import cli
from tests.support.api import ROOT
from tests.support.old_jobs import running
from tests.unit.cli.test_convert import SAMPLE, convert

TYPED = ["010", "1.10", "no", "On", "0x1F", "1_000", "1.0e-3", "+1", ".5", "True", ".inf", "0b_", "9" * 5000]


@pytest.mark.parametrize("typed", TYPED, ids=lambda typed: typed[:9])
def test_an_unquoted_scalar_stays_as_typed_wherever_kubernetes_has_text(typed):
    container = f"{{name: a, image: i, command: [torchrun, t.py], args: [{typed}], env: [{{name: A, value: *it}}]}}"
    text = f"""
        apiVersion: kubeflow.org/v1
        kind: PyTorchJob
        metadata: {{name: job, labels: {{version: &it {typed}}}}}
        spec:
          pytorchReplicaSpecs:
            Worker:
              template:
                spec:
                  nodeSelector: {{{typed[:99]}: *it}}
                  initContainers: [{container}]
                  containers: [&first {container}, {{<<: *first, name: b}}]
                  enableServiceLinks: no
                  volumes: [{{name: v, secret: {{defaultMode: 0400}}}}]
    """
    job = yaml.safe_load(CliRunner().invoke(cli, ["convert", "-f", "-"], input=text).stdout)
    pod = job["spec"]["template"]["spec"]
    found = [(each["args"], each["env"][0]["value"]) for each in (*pod["initContainers"], *pod["containers"])]
    assert found == [([typed], typed)] * 3
    assert (job["metadata"]["labels"], pod["nodeSelector"]) == ({"version": typed}, {typed[:99]: typed})
    assert (pod["enableServiceLinks"], pod["volumes"][0]["secret"]["defaultMode"]) == (False, 0o400)


def test_arguments_in_json_stay_as_typed():
    text = json.dumps(running(["torchrun", "t.py"], args="ARGS")).replace('"ARGS"', "[1.10, 1e-3, true, null]")
    (job,), _ = convert(text)
    assert job["spec"]["template"]["spec"]["containers"][0]["args"] == ["1.10", "1e-3", "true", "null"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_in_any_script_comes_out_as_it_went_in(encoding):
    text = "Zoe\u0308\u2019s 実験 👩\u200d💻\xa0№ 1\n\t Жизнь "
    data = yaml.safe_dump(running(["torchrun", "t.py", text]), allow_unicode=True).encode(encoding)
    job = yaml.safe_load(CliRunner().invoke(cli, ["convert", "-f", "-"], input=data).stdout)
    assert job["spec"]["template"]["spec"]["containers"][0]["command"][-1] == text


def with_field(field):
    return SAMPLE.replace("          containers:", f"          {field}\n          containers:")


MERGES = "kind: A\n0: &0 {a: b}\n" + "".join(f"{n + 1}: &{n + 1} {{<<: [*{n}, *{n}]}}\n" for n in range(40))
REFUSED = {
    "a list for text": (with_field("schedulerName: [volcano]"), "schedulerName must be text, not ['volcano']"),
    "a mapping for a word": (SAMPLE.replace("- -c", "- --note: it"), "command[1] must be text"),
    "400 deep": (with_field(f"x: {'{a: ' * 400}{'}' * 400}"), "more than 100 deep, at line 23"),
    "a list 400 deep": (with_field(f"x: {'[' * 400}{']' * 400}"), "more than 100 deep, at line 23"),
    "a field 400 deep in JSON": (
        json.dumps(running(["torchrun", "t.py"], x="X")).replace('"X"', '{"a": ' * 400 + "1" + "}" * 400),
        "more than 100 deep",
    ),
    "a million deep": ("- " * 10**6, "more than 100 deep"),
    "400 deep in JSON": ("[" * 400 + "]" * 400, "more than 100 deep"),
    "a million deep in JSON": ("[" * 10**6, "more than 100 deep"),
    "a flat list of 4 MB": (with_field(f"x: [{'a,' * 2_000_000}]"), "more than 400,000 values"),
    "merges that double": (MERGES, "more than 400,000 values"),
    "a long command": (running(["torchrun", "${a" * 60_000]), "the limit is 131,072"),
    "a long count": (SAMPLE.replace("replicas: 2", f"replicas: {'9' * 5000}"), "replicas must be a whole number"),
    "an unknown tag": (with_field("x: !Ref y"), "line 23 is not valid YAML: the tag !Ref"),
    "a key twice in JSON": ('{"kind": "A", "kind": "B"}', "kind is there twice"),
}


@pytest.mark.timeout(20)
@pytest.mark.parametrize("case", REFUSED)
def test_a_file_beyond_reason_is_refused_with_its_cause(case):
    data, cause = REFUSED[case]
    with pytest.raises(click.ClickException) as raised:
        convert(data)
    assert cause in raised.value.message


@pytest.mark.timeout(20)
@pytest.mark.parametrize("text", ["${a" * 60_000, "a" * 200_000], ids=["unclosed variables", "one word"])
def test_a_long_value_is_kept(text):
    (job,), warnings = convert(running(["torchrun", "t.py"], env=[{"name": "A", "value": text}]))
    assert (job["spec"]["template"]["spec"]["containers"][0]["env"][0]["value"], warnings) == (text, [])


def replacements(value, wrong):
    """Copies of the value, each with one of its parts replaced."""
    yield wrong
    if isinstance(value, dict):
        yield from (value | {key: part} for key in value for part in replacements(value[key], wrong))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from ([*value[:index], part, *value[index + 1 :]] for part in replacements(item, wrong))


@pytest.mark.parametrize("wrong", [None, True, -1, 1.5, "", "x", [], [[]], [None], {}, {"x": []}], ids=repr)
def test_a_value_of_the_wrong_kind_never_gives_a_traceback(wrong):
    samples = [each for file in ROOT.glob("examples/migration/*.yaml") for each in yaml.safe_load_all(file.read_text())]
    kubeflow = next(sample for sample in samples if sample["kind"] == "PyTorchJob")
    template = kubeflow["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]
    template["metadata"] = kubeflow["metadata"] = kubeflow["metadata"] | {"annotations": {"queue": "a"}}
    template["spec"] |= {"schedulerName": "volcano", "priorityClassName": "high"}
    template["spec"]["containers"][0] |= {"env": [{"name": "PET_MAX_RESTARTS", "value": "1"}], "ports": [{"name": "a"}]}
    kubeflow["spec"]["runPolicy"]["schedulingPolicy"] = {"priorityClass": "low", "scheduleTimeoutSeconds": 5}
    scaler = {"kind": "HorizontalPodAutoscaler", "spec": {"scaleTargetRef": {"kind": "PyTorchJob"}}}
    for document in replacements([*samples, scaler], wrong):
        with suppress(click.ClickException):
            convert(json.dumps(document))
