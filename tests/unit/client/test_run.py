"""The values of `run` arrive in a container as they were typed."""

import re

import pytest

from elasticjob.api.status import Worker
from elasticjob.client.errors import ClientError
from elasticjob.client.run import Run, translate
from elasticjob.controller.children import worker
from elasticjob.controller.settings import AgentSettings
from tests.support.scene import make_job

TYPED = ["pa$$word", "$$$", "$(A)", "$$(A)", "$(PET_NNODES)", "$(undefined)", "$A ${A} $", "$($(A))"]


def started(container):
    """The container's command and variables, after the expansion that Kubernetes documents for them."""
    variables = {}

    def expanded(text):
        return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[0] == "$$" else variables.get(m[1], m[0]), text)

    for variable in container["env"]:
        variables[variable["name"]] = expanded(variable.get("value", ""))
    return list(map(expanded, container["command"])), variables


def pod_of(run):
    job = make_job(**translate("job", run, b"", pytest.fail)[0])
    job.status.workers = [Worker(name="w")]
    return worker.pod(job, "w", "10.0.1.1", AgentSettings())["spec"]


@pytest.mark.parametrize("typed", TYPED)
def test_dollars_get_past_the_kubelet(tmp_path, typed):
    for name in (f"{typed}.py", f"{typed}.txt"):
        (tmp_path / name).touch()
    files = {"dir": tmp_path, "requirements": tmp_path / f"{typed}.txt"}
    pod = pod_of(Run(image="i", nodes=1, args=[f"{typed}.py", typed], env={"A": "1", "P": typed}, **files))
    (words, variables), (unpacking, for_pip) = started(pod["containers"][0]), started(pod["initContainers"][0])
    assert words[-2:] == [f"{typed}.py", typed]
    assert unpacking[-1].endswith(f"/{typed}.txt")
    assert variables["P"] == for_pip["P"] == typed


def test_the_resize_policy_is_left_to_the_operator_unless_it_is_given():
    assert "resizePolicy" not in translate("job", Run(image="i", nodes=1, args=["train.py"]), b"", pytest.fail)[0]


def test_resume_args_are_not_escaped_because_they_travel_in_the_order(tmp_path):
    run = Run(image="i", nodes=1, args=["train.py"], resume_args=[*TYPED, tmp_path])
    assert translate("job", run, b"", pytest.fail)[0]["resumeArgs"] == [*TYPED, str(tmp_path)]


def test_a_command_that_the_operator_would_refuse_creates_no_job():
    with pytest.raises(ClientError, match="the limit is 131,072"):
        pod_of(Run(image="i", nodes=1, args=["train.py", "x" * 131_072]))
