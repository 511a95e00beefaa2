import pytest

from tests.support.agents import Stage


@pytest.fixture
def stage(tmp_path):
    stage = Stage(tmp_path)
    stage.patience = 240  # several processes import a framework at once
    with stage.undo:
        yield stage
