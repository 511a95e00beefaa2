"""A job with no complete checkpoint begins where it first began, whatever its script has found since."""

import pytest

from elasticjob.training.frameworks.checkpoints import Pointers


@pytest.fixture
def pointers(tmp_path, monkeypatch):
    monkeypatch.setenv("ELASTICJOB_RUN_ID", "run")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").mkdir()
    for name in ("out/earlier", "out/own", "download"):
        (tmp_path / name).touch()
    return Pointers("out")


@pytest.mark.parametrize("first", [None, "out/earlier", "download"])
def test_only_the_first_choice_counts(pointers, first):
    assert pointers.origin(first) == first
    pointers.keep_origin(first)
    pointers.keep_origin("out/own")
    assert pointers.origin("out/own") == first


def test_a_checkpoint_that_is_gone_is_replaced_only_by_one_from_outside_the_output_folder(pointers, tmp_path):
    pointers.keep_origin("out/earlier")
    (tmp_path / "out/earlier").unlink()
    assert pointers.origin("download") == "download"
    with pytest.raises(RuntimeError, match="began from out/earlier, which has since been changed or deleted"):
        pointers.origin("out/own")
