"""A job with no complete checkpoint never resumes from one of its own, and else does what its script says."""

import pytest

from elasticjob.training.frameworks.checkpoints import Pointers


@pytest.fixture
def pointers(tmp_path, monkeypatch):
    monkeypatch.setenv("ELASTICJOB_RUN_ID", "run")
    monkeypatch.chdir(tmp_path)
    for name in ("earlier", "own", "other"):
        (tmp_path / name).touch()
    return Pointers("out")


@pytest.mark.parametrize("first", [None, "earlier"])
def test_only_its_own_checkpoint_is_replaced_and_by_the_first_choice(pointers, tmp_path, first):
    origin = pointers.origin
    origin.keep(first)
    origin.note_own(str(tmp_path / "own"))
    origin.keep("own")
    (tmp_path / "last").symlink_to("own")
    assert list(map(origin.choose, ("own", "last", "other", None))) == [first, first, "other", None]


def test_a_first_choice_that_is_gone_matters_only_if_the_script_asks_for_the_jobs_own(pointers, tmp_path):
    pointers.origin.keep("earlier")
    pointers.origin.note_own("own")
    (tmp_path / "earlier").unlink()
    assert pointers.origin.choose("earlier") == "earlier"  # as when an earlier stage has saved it again
    with pytest.raises(RuntimeError, match="earlier, which it began from, has been changed or deleted"):
        pointers.origin.choose("own")


def test_a_training_does_not_resume_from_a_later_ones_checkpoint_but_may_from_an_earlier_ones(pointers):
    first, second = pointers, Pointers("out", training=1)
    for training, path in ((first, "earlier"), (second, "own")):
        training.origin.keep(None)
        training.note_own(path)
    assert (first.origin.choose("own"), second.origin.choose("earlier")) == (None, "earlier")
