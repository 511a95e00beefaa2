"""Scripts that draw random numbers, order their own samples or evaluate unevenly, against stock torchrun."""

import pytest

from tests.support.frameworks.same_run import SCRIPTS, assert_same_run, run_stock
from tests.support.frameworks.trial import Trial

TRAINER, LIGHTNING = [SCRIPTS / "with_trainer.py", "dropout"], [SCRIPTS / "with_lightning.py", "dropout"]
WITH_REBUILT_BUCKETS = "ddp_find_unused_parameters=false"
RUNS = {
    "trainer, weighted, masking and scoring": [*TRAINER, "weighted", "masks", "scores", "gathers"],
    "trainer, by length, with workers and seeds by rank": [
        *(*TRAINER, "by_length", "masks", "seeds_by_rank"),
        *("dataloader_num_workers=2", "gradient_accumulation_steps=3", "num_train_epochs=6"),
    ],
    "trainer, with a running mean of each rank's own": [*TRAINER, "own_loss", "normalizes", WITH_REBUILT_BUCKETS],
    "lightning, with a list and a buffer of each rank's own": [*LIGHTNING, "normalizes"],
    "lightning, weighted, noisy and scoring": [*LIGHTNING, "weighted", "noisy", "scores"],
    "lightning, with persistent workers and seeds by rank": [
        *(*LIGHTNING, "noisy", "workers", "two_workers", "seeds_by_rank"),
        *("val_check_interval=1.0", "accumulate_grad_batches=3", "max_epochs=9"),
    ],
}


@pytest.mark.parametrize("command", RUNS.values(), ids=RUNS)
def test_a_run_through_changes_draws_and_evaluates_as_stock_torchrun_does(stage, command):
    run_stock(stock := stage.folder / "stock", command, 3)
    trial = Trial(stage, command, 3)
    trial.go_through_changes(3)
    assert_same_run(trial.folder, stock)
    best, expected = ([path.name for path in folder.glob("best/*.ckpt")] for folder in (trial.folder, stock))
    assert best == expected
