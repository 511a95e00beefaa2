"""A job with no complete checkpoint never resumes from one of its own, and never takes one training for another."""

import argparse
import collections
import itertools
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch

import elasticjob
from elasticjob.training.errors import CannotResume
from elasticjob.training.frameworks import call_site, origin, variables
from elasticjob.training.frameworks.held import checkpoints
from elasticjob.training.frameworks.recorded import Training

wrapped = argparse.Namespace  # as OmegaConf keeps its values


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ELASTICJOB_RUN_ID", "run")
    monkeypatch.setattr(call_site, "is_framework", lambda module: module != __name__)  # this file is the script
    monkeypatch.setattr(call_site, "is_installed", lambda module: False)
    monkeypatch.chdir(tmp_path)
    for name in ("earlier", "own", "other"):
        (tmp_path / name).touch()


@pytest.fixture
def start(monkeypatch):
    """Begins a new process's trainings, each from the checkpoint that is named for it."""

    def begin(*asked, weights="first"):
        monkeypatch.setattr(checkpoints, "_trainings", collections.Counter())
        sites = [call_site.CallSite(str(line), {}, {}) for line in range(len(asked))]
        calls = [Training(site, "8 steps", weights, torch.nn.Module, list, dict) for site in sites]
        trainings = [checkpoints.Held("out", call, lambda: torch.device("cpu")) for call in calls]
        for training, path in zip(trainings, asked, strict=True):
            training.begin(path)
        return trainings

    return begin


@pytest.mark.parametrize("first", [None, "earlier"])
def test_only_its_own_checkpoint_is_replaced_and_by_the_first_choice(start, tmp_path, first):
    start(first)[0].before_save(tmp_path / "own")
    (tmp_path / "last").symlink_to("own")
    assert [start(asked)[0].path_to_begin_from() for asked in ("own", "last", "other", None)] == [
        first,
        first,
        "other",
        None,
    ]


def test_a_first_choice_that_is_gone_matters_only_if_the_script_asks_for_the_jobs_own(start, tmp_path):
    start("earlier")[0].before_save("own")
    (tmp_path / "earlier").unlink()
    assert start("earlier")[0].path_to_begin_from() == "earlier"  # as when an earlier stage has saved it again
    with pytest.raises(CannotResume, match="earlier, which it began from, has been changed or deleted"):
        start("own")[0].path_to_begin_from()


def test_a_training_does_not_resume_from_a_later_ones_checkpoint_but_may_from_an_earlier_ones(start):
    for training, path in zip(start(None, None), ("earlier", "own"), strict=True):
        training.before_save(path)
    assert [training.path_to_begin_from() for training in start("own", "earlier")] == [None, "earlier"]


def test_a_job_that_could_not_record_where_it_began_trains_but_does_not_take_its_own_for_that(start, tmp_path):
    (tmp_path / "out").touch()
    (training,) = start(None)
    with pytest.raises(NotADirectoryError):
        training.before_save("own")
    (tmp_path / "out").unlink()
    training.before_save("own")
    with pytest.raises(CannotResume, match="could not record where it began"):
        start("own")[0].path_to_begin_from()


def test_after_a_save_with_no_fingerprint_a_job_goes_back_only_with_its_first_weights(start):
    start(None)[0].before_save("own")
    assert start("own")[0].path_to_begin_from() is None
    with pytest.raises(CannotResume, match="begins with other weights than at first"):
        start(None, weights="trained")[0].path_to_begin_from()


def test_a_record_that_cannot_be_read_is_not_taken_for_a_missing_one(start, tmp_path):
    (tmp_path / "out/.elasticjob/run/origin.json").mkdir(parents=True)
    with pytest.raises(IsADirectoryError):
        start("own")


@pytest.mark.parametrize("asked", ["last", "own"])
def test_without_a_sight_of_its_saves_a_restart_needs_a_record_that_names_a_file(start, monkeypatch, asked):
    if asked == "last":
        assert start(asked)[0].path_of_the_first_start() == asked
    monkeypatch.setattr(checkpoints.loading, "steps_taken", 5)
    with pytest.raises(CannotResume, match="can't tell whether that is what it began from"):
        start(asked)[0].path_of_the_first_start()


def test_naming_a_call_site_shows_no_secret_keeps_no_model_alive_and_spares_the_scripts_locals():
    def main(token, keeps_locals):
        model, settings = torch.nn.Module(), locals() if keeps_locals else {}
        site, reference = call_site.describe(), weakref.ref(model)
        del model
        return token in str(site), reference() is None, "token" in settings

    assert list(map(main, ["secret"] * 2, [False, True])) == [(False, True, False), (False, False, True)]


def test_an_argument_that_differs_between_starts_does_not_hide_a_training():
    def train(name):
        return call_site.describe().name

    names = iter(["at noon", "at one"])
    first, second = itertools.starmap(lambda: train(next(names)), [(), ()])
    assert first == second is not None


def test_a_model_may_have_a_method_named_param_groups():
    model = torch.nn.Linear(1, 1)
    model.param_groups = list
    assert (bool(origin.fingerprint(model)), elasticjob.State(model=model)._replica.optimizers()) == (True, [])


def test_call_sites_differ_by_line_and_by_turn_and_are_unknown_in_a_loop_that_names_no_turn():
    sites = [call_site.describe().name]
    sites += [call_site.describe().name]
    for _fold, _rows in enumerate([[], []]):
        sites += [call_site.describe().name]
    turn = 0
    while (turn := turn + 1) < 3:
        sites += [call_site.describe().name]
    sites += [call_site.describe().name for _fold in range(2)]
    assert len(set(sites) - {None}) == 8
    for _steps, _rows in [(8, [])]:
        assert call_site.describe().name is None
    is_done = False
    while not is_done:
        assert call_site.describe().name is None
        is_done = True


def test_a_call_in_a_thread_is_unknown_since_its_loop_is_out_of_sight():
    with ThreadPoolExecutor() as pool:
        assert pool.submit(lambda: call_site.describe().name).result() is None


@pytest.mark.parametrize(
    ("name", "first", "second", "is_another"),
    [
        ("rate", 0.1, 0.2, True),
        ("optimizer", "adam", "sgd", True),
        ("layers", [8, 8], [8, 8, 8], True),
        ("rows", numpy.arange(900), numpy.arange(900)[::-1], True),
        ("config", {"model": argparse.Namespace(dropout=0.1)}, {"model": argparse.Namespace(dropout=0.2)}, True),
        ("split", torch.arange(5000), torch.arange(5000).flip(0), True),
        ("training_args", argparse.Namespace(lora_rank=8), argparse.Namespace(lora_rank=16), True),
        ("hydra", wrapped(_content={"p": wrapped(_val=0.1)}), wrapped(_content={"p": wrapped(_val=0.2)}), True),
        ("decay", "0.00005", "0.00003", True),
        pytest.param("begin", time.time(), time.time() + 60, False, id="a time"),
        ("is_world_process_zero", True, False, False),
        ("wandb_id", "k3x9qa7b", "z1m2n3o4", False),
        ("start_time", 1.5, 2.5, False),
        ("name", "run-2027-01-01-0900", "run-2027-01-01-1000", False),
        ("resume_from", "a", "b", False),
    ],
)
def test_a_call_in_a_loop_is_another_training_if_its_hyperparameters_differ(name, first, second, is_another):
    def variables_with(**settings):
        scores = [settings]  # noqa: F841 (what is set outside the loop does not count)
        for _fold in range(1):
            drawn = settings  # noqa: F841
            result = origin.Request(None, *call_site.describe(), "", "")
        return result

    ours, theirs = variables_with(**{name: first}), variables_with(**{name: second})
    assert (origin.changed_variable(ours, theirs._asdict()) or "").startswith(f"drawn.{name}") == is_another


def test_reading_variables_raises_nothing_and_has_a_limit():
    class Lazy:
        __slots__ = ()

        def __getattribute__(self, name):
            pytest.fail(f"{name} was read")

    awkward = {
        "lazy": Lazy(),
        "parameters": list(torch.nn.LazyLinear(2).parameters()),
        "dead": weakref.proxy(torch.nn.Module()),
        "jagged": torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
        "rows": {label: [list(range(60))] * 50 for label in range(77)},
        "rate": 0.1,
    }
    found = variables.digests_of(awkward)
    assert ("rate" in found, len(found) < 1100) == (True, True)


def test_a_record_of_a_later_version_is_refused(start, tmp_path):
    start(None)
    (tmp_path / "out/.elasticjob/run/origin.json").write_text('{"version": 2}')
    with pytest.raises(ValueError, match="format version 2"):
        start(None)
