"""A framework's script under `resizePolicy: Restart`."""

import pytest

from tests.support.frameworks.same_run import SCRIPTS, Notes
from tests.support.frameworks.trial import Trial


@pytest.mark.parametrize(
    ("script", "framework"), [("with_trainer.py", "transformers"), ("with_lightning.py", "lightning")]
)
def test_its_framework_is_recognised_and_imported_ahead_on_every_node(stage, script, framework):
    trial = Trial(stage, [SCRIPTS / script], nodes=0, ELASTICJOB_WARM_START="true")
    trial.set_pace(1)
    assert trial.train("a").framework == framework
    stage.until(lambda: "imported ahead" in stage.log("a"), "the imports")
    assert "is not imported ahead" not in stage.log("a")
    trial.drain()
    trial.train("ba")
    imported = sorted((rank, was_there) for _, rank, _, was_there in Notes(trial.folder).named("imported"))
    assert imported == [(0, False), (0, True), (1, True)]
