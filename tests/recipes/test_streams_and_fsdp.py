"""Both frameworks' iterable datasets and FSDP, and dropout, with `resizePolicy: InPlace`."""

import json
import os
import signal
from pathlib import Path

import pytest

from tests.support.frameworks.same_run import SCRIPTS, Notes, assert_same_run, assert_same_weights, run_stock
from tests.support.frameworks.trial import Trial

TRAINER, LIGHTNING = str(SCRIPTS / "with_trainer.py"), str(SCRIPTS / "with_lightning.py")
BY_RANK = 'accelerator_config={"dispatch_batches":false}'
STREAMS = {
    "dealt out": ["stream"],
    "masked in workers": ["stream", "masks", "dataloader_num_workers=2"],
    "a reader for each rank": ["stream", BY_RANK],
    "masked in each rank's worker": ["stream", "masks", "dataloader_num_workers=1", BY_RANK],
    "streamed": ["streamed"],
    "streamed, with a shuffle buffer and shards by rank": ["streamed", "buffered", BY_RANK],
}


@pytest.mark.parametrize("words", STREAMS.values(), ids=STREAMS)
def test_an_iterable_dataset_gives_the_run_of_the_full_size(stage, words):
    command, samples = [TRAINER, *words, "dropout", "max_steps=40"], "96" if "buffered" in words else "100"
    run_stock(stock := stage.folder / "stock", command, 3, SAMPLES=samples)
    trial = Trial(stage, command, 3, SAMPLES=samples)
    trial.go_through_changes(3)
    assert_same_run(trial.folder, stock)


@pytest.mark.parametrize("words", [["stream"], ["stream", "noisy", "two_workers"], ["streamed"]], ids=" ".join)
def test_an_iterable_dataset_under_lightning_gives_the_run_of_the_full_size(stage, words):
    command = [LIGHTNING, *words, "dropout", "val_check_interval=5", "max_steps=36"]
    run_stock(stock := stage.folder / "stock", command, 3)
    trial = Trial(stage, command, 3)
    trial.go_through_changes(3)
    assert_same_run(trial.folder, stock)


def test_a_streaming_dataset_is_not_read_again_from_its_start(stage):
    trial = Trial(stage, [TRAINER, "streamed", "max_steps=40"], 2, SAMPLES="6000")
    trial.train("a", steps=30)
    trial.drain()
    trial.train("a", steps=1)
    trial.finish()
    assert 8 * 40 <= len(Notes(trial.folder).named("read")) < 8 * 45


@pytest.mark.parametrize("rounds", [["ab"], ["a", "a"]], ids=["on two ranks", "after a change"])
def test_an_iterable_dataset_whose_order_is_by_chance_is_refused(stage, rounds):
    trial = Trial(stage, [TRAINER, "stream", "by_chance", "max_steps=99"], 2, SAMPLES="1000")
    for pods in rounds[:-1]:
        trial.train(pods)
        trial.drain()
    trial.begin(rounds[-1])
    outcome = stage.outcome("a")
    assert (outcome.cause, "gives other samples when it is read again" in outcome.traceback) == ("unsupported", True)


def fsdp(version, kind):
    config = {"fsdp_version": version, "version": version, "state_dict_type": f"{kind}_STATE_DICT"}
    return [TRAINER, 'fsdp="full_shard"', f"fsdp_config={json.dumps(config | {'sync_module_states': False})}"]


FAILS_IN_OLDER_ACCELERATE = pytest.mark.xfail(
    any(Path(os.environ["FRAMEWORKS"]).glob("accelerate-1.12.*")),
    reason="accelerate 1.12 saves this optimizer by its parameters' names, and loads it by their numbers",
    strict=True,
)
SHARDED = {
    "trainer, FSDP2, sharded": pytest.param(fsdp(2, "SHARDED"), marks=FAILS_IN_OLDER_ACCELERATE),
    "trainer, FSDP2, full": fsdp(2, "FULL"),
    "trainer, FSDP1, sharded": pytest.param(fsdp(1, "SHARDED"), marks=FAILS_IN_OLDER_ACCELERATE),
    "lightning, full": [LIGHTNING, 'fsdp="full"'],
    "lightning, sharded": [LIGHTNING, 'fsdp="sharded"'],
}


@pytest.mark.parametrize("command", SHARDED.values(), ids=SHARDED)
def test_fsdp_restarts_from_its_checkpoints_as_the_run_of_the_full_size(stage, command):
    run_stock(stock := stage.folder / "stock", command, 3)
    trial = Trial(stage, command, 3)
    assert not trial.train("ab").in_place
    trial.drain()
    grown = trial.train("abc", steps=7)
    assert (grown.lost, grown.framework) == (0, "transformers" if TRAINER in command else "lightning")
    stage.signal("a", signal.SIGKILL)
    stage.stop("abort")
    assert trial.train("bc").resumed_from >= 6
    trial.finish()
    assert_same_run(trial.folder, stock, has_spare_passes=True)


@pytest.mark.parametrize("command", [SHARDED["trainer, FSDP2, sharded"], SHARDED["lightning, sharded"]])
def test_fsdp_on_nodes_that_share_no_disk_restarts_from_the_url(stage, command):
    run_stock(stock := stage.folder / "stock", command, 2)
    (out := stage.folder / "run/out").mkdir(parents=True)
    launcher = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs own {out} && exec torchrun "$@"', "sh"]
    trial = Trial(stage, command, 2, launcher=launcher, ELASTICJOB_CHECKPOINT_URL=f"file://{stage.folder}/bucket")
    trial.train("ab", steps=3)
    trial.drain()
    assert trial.train("c").lost == 0
    trial.finish()
    assert_same_run(trial.folder, stock, has_spare_passes=True)


def test_at_one_size_a_loss_and_a_suspension_leave_the_dropout_of_an_undisturbed_run(stage):
    command = [TRAINER, "dropout"]
    run_stock(stock := stage.folder / "stock", command, 2)
    trial = Trial(stage, command, 2)
    trial.train("ab", steps=4)
    trial.lose("a")
    trial.train("bc", steps=4)
    trial.suspend()
    trial.train("xy")
    trial.finish()
    assert_same_weights(trial.folder, stock)
