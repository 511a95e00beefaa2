"""A round's phase only moves on, whichever thread comes first, and its threads end with it."""

import pytest

from elasticjob.training.groups.scope import Phase, Scope


@pytest.mark.parametrize(
    ("asked", "reached"),
    [
        ("TRAINING STOPPING ABORTED CLOSED", "CLOSED"),
        ("STOPPING TRAINING", "STOPPING"),
        ("TRAINING FINISHED STOPPING ABORTED", "FINISHED"),
        ("TRAINING STOPPING FINISHED ABORTED", "FINISHED"),
        ("TRAINING STOPPING ABORTED FINISHED", "ABORTED"),
    ],
)
def test_a_stopped_round_never_trains_and_a_finished_one_is_never_aborted(asked, reached):
    scope = Scope()
    for name in asked.split():
        scope.enter(Phase[name])
    assert scope.phase is Phase[reached]


def test_a_thread_hears_of_a_phase_that_has_already_been_left(monkeypatch):
    monkeypatch.setattr("elasticjob.training.groups.scope._JOIN_SECONDS", 60)
    scope = Scope()
    thread = scope.start("test", lambda: scope.wait(Phase.STOPPING))
    assert (scope.enter(Phase.STOPPING), scope.enter(Phase.ABORTED)) == (True, True)
    scope.close()
    assert (thread.is_alive(), scope.phase) == (False, Phase.CLOSED)
