import json
from contextlib import suppress

import click
import pytest
import yaml
from click.testing import CliRunner

from elasticjob.cli.main import cli
from tests.support.old_jobs import pytorchjob, size, torchelastic
from tests.support.train_jobs import CASES, CLAIMED, LOST_VARIABLES, REFUSED, runtime, step, trainjob
from tests.unit.cli.test_convert import SAMPLE, convert, cut_to
from tests.unit.cli.test_convert_input import replacements


@pytest.mark.parametrize(("old", "base", "expected", "topics"), CASES.values(), ids=CASES)
def test_each_shape_converts_with_one_warning_for_each_loss(old, base, expected, topics):
    (*_, job), warnings = convert([old, base])
    assert cut_to(expected, job["spec"]) == expected
    others = [warning for warning in warnings if LOST_VARIABLES not in warning]
    assert len(warnings) - len(others) == ("torch" in base["spec"]["mlPolicy"])
    assert len(others) == len(topics), others
    assert all(topic in warning for topic, warning in zip(topics, others, strict=True)), others


@pytest.mark.parametrize("cause", REFUSED)
def test_what_would_change_the_training_is_refused_with_its_cause(cause):
    with pytest.raises(click.ClickException) as raised:
        convert(list(REFUSED[cause]))
    assert raised.value.message.startswith("TrainJob job: ")
    assert cause in raised.value.message


def test_a_claim_that_jobset_would_create_comes_before_the_job():
    (claim, _), _ = convert(list(CASES["a claim of JobSet's"][:2]))
    assert (claim["kind"], claim["metadata"], claim["spec"]) == ("PersistentVolumeClaim", {"name": "job-data"}, CLAIMED)


def test_jobs_that_share_a_runtime_do_not_share_their_settings():
    (first, second), _ = convert([runtime(), trainjob(image="mine"), trainjob()])
    assert [job["spec"]["template"]["spec"]["containers"][0]["image"] for job in (first, second)] == ["mine", "base"]


def namespaced(name):
    return runtime(step(container={"image": name}), kind="TrainingRuntime", metadata={"namespace": name})


def test_a_runtime_is_chosen_by_its_kind_and_namespace():
    reference = {"runtimeRef": {"name": "base", "kind": "TrainingRuntime"}}
    runtimes = [runtime(), namespaced("a"), namespaced("b")]
    (job,), warnings = convert([*runtimes, trainjob(spec=reference, metadata={"namespace": "b"})])
    assert job["spec"]["template"]["spec"]["containers"][0]["image"] == "b"
    assert sum("is left out" in warning for warning in warnings) == 2
    with pytest.raises(click.ClickException, match="more than one TrainingRuntime base"):
        convert([*runtimes, trainjob(spec=reference)])


@pytest.mark.parametrize("old", [[trainjob(), runtime()], pytorchjob(), torchelastic()], ids=["v2", "v1", "elastic"])
@pytest.mark.parametrize(
    ("nodes", "expected", "topics"),
    [
        ("2", size(2, 2, 2), []),
        ("1:2", size(1, 2, 2), ["must then resume"]),
        ("3:8", size(3, 8, 8), ["from 2 to 8 nodes", "must then resume"]),
    ],
)
def test_nodes_makes_any_job_elastic(old, nodes, expected, topics):
    result = CliRunner().invoke(cli, ["convert", "-f", "-", "--nodes", nodes], input=json.dumps(old))
    assert cut_to(expected, yaml.safe_load(result.stdout)["spec"]) == expected
    warnings = [line for line in result.stderr.splitlines() if "--nodes" in line]
    assert all(topic in warning for topic, warning in zip(topics, warnings, strict=True))


def test_nodes_also_bounds_the_autoscaler():
    result = CliRunner().invoke(cli, ["convert", "-f", "-", "--nodes", "2:3"], input=SAMPLE)
    _, autoscaler = yaml.safe_load_all(result.stdout)
    assert (autoscaler["spec"]["minReplicas"], autoscaler["spec"]["maxReplicas"]) == (2, 3)


@pytest.mark.parametrize("nodes", ["0:2", "3:2", "1:9999", "a"])
def test_a_bad_range_is_refused(nodes):
    result = CliRunner().invoke(cli, ["convert", "-f", "-", "--nodes", nodes], input=SAMPLE)
    assert (result.exit_code, result.stdout) == (2, "")
    assert "--nodes" in result.stderr


@pytest.mark.parametrize("wrong", [None, [[]]], ids=repr)
@pytest.mark.parametrize("case", ["patches", "initializers", "mpirun"])
def test_a_value_of_the_wrong_kind_never_gives_a_traceback(case, wrong):
    for documents in replacements(list(CASES[case][:2]), wrong):
        with suppress(click.ClickException):
            convert(json.dumps(documents))
