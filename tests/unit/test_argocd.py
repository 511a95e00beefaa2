"""The health check, in the Lua that Argo CD has."""

import pytest
import yaml
from lupa.lua51 import LuaRuntime

from elasticjob.controller.planning.snapshot import Problem
from tests.support.api import ROOT
from tests.support.managed_scene import ManagedScene

(SCRIPT,) = yaml.safe_load((ROOT / "examples/argocd/argocd-cm.yaml").read_text())["data"].values()


def health(body):
    lua = LuaRuntime()
    lua.globals().obj = lua.table_from(body, recursive=True)
    return lua.execute(SCRIPT).status


def succeed(scene):
    for number in scene.train(0, 1, 2).members:
        scene.report(number, "succeeded")
        scene.wait().exit(number, 0)


@pytest.mark.parametrize(
    ("story", "expected"),
    [
        (lambda scene: None, "Progressing"),
        (lambda scene: scene.train(0, 1), "Healthy"),
        (lambda scene: scene.wait(1).change(0, problem=Problem("ImagePullFailed", "absent")), "Degraded"),
        (lambda scene: scene.edit(suspend=True), "Suspended"),
        (lambda scene: scene.edit(active_deadline_seconds=1), "Degraded"),
        (succeed, "Healthy"),
    ],
)
def test_each_state_has_its_health_once_the_operator_has_seen_the_spec(story, expected):
    scene = ManagedScene()
    story(scene)
    body = scene.wait(2).job.to_json()
    assert health(body) == expected
    assert health(body | {"metadata": {"generation": 2}}) == health({"metadata": {"generation": 1}}) == "Progressing"
