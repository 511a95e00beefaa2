"""Unchanged Trainer and Lightning scripts under real agents, against stock torchrun at the full size."""

import pytest

from elasticjob.protocol import etcd_gateway, records
from tests.support.frameworks.same_run import SCRIPTS, Notes, assert_same_run, assert_same_weights, run_stock
from tests.support.frameworks.trial import Trial

TRAINER, LIGHTNING = SCRIPTS / "with_trainer.py", SCRIPTS / "with_lightning.py"
both = pytest.mark.parametrize("script", [TRAINER, LIGHTNING], ids=["trainer", "lightning"])
BY_EPOCH = ['eval_strategy="epoch"', 'save_strategy="epoch"', 'logging_strategy="epoch"', "num_train_epochs=8"]
# The command, the nodes, and the processes on each.
RUNS = {
    "trainer with LoRA, workers and early stopping": (
        [
            TRAINER,
            "lora",
            "stops_early",
            "evaluates_first",
            "load_best_model_at_end=true",
            "eval_steps=6",
            "num_train_epochs=8",
            "dataloader_num_workers=1",
            'include_num_input_tokens_seen="non_padding"',
        ],
        3,
        1,
    ),
    "trainer with a loss that gathers, by epoch": (
        [TRAINER, "gathers", "own_loss", "eval_on_start=true", *BY_EPOCH],
        3,
        1,
    ),
    "trainer compiled, saving only its model": (
        [TRAINER, 'torch_compile_backend="eager"', "save_only_model=true"],
        2,
        1,
    ),
    "trainer with accelerate's autocast and no clipping": ([TRAINER, "autocasts", "max_grad_norm=0"], 2, 1),
    "lightning with a weight average and a time limit": ([LIGHTNING, "averages", 'max_time="00:01:00:00"'], 2, 1),
    "seq2seq trainer with two processes a node": (
        [TRAINER, "seq2seq", "average_tokens_across_devices=false", "max_steps=40", "saves_on_sigterm"],
        2,
        2,
    ),
    "lightning with workers and early stopping": (
        [LIGHTNING, "workers", "stops_early", "gathers", "evaluates_first", "max_epochs=9"],
        3,
        1,
    ),
    "pytorch_lightning with two processes a node": (
        [
            LIGHTNING,
            "pytorch_lightning",
            "plateau",
            "default_checkpoints",
            "num_nodes=2",
            "max_epochs=9",
            "max_steps=38",
        ],
        2,
        2,
    ),
}


@pytest.mark.parametrize(("command", "nodes", "procs"), RUNS.values(), ids=RUNS)
def test_a_run_through_changes_is_stock_torchruns_at_the_full_size(stage, command, nodes, procs):
    run_stock(stock := stage.folder / "stock", [*command, "stock"], nodes, procs)
    trial = Trial(stage, command, nodes, procs)
    trial.go_through_changes(nodes)
    assert_same_run(trial.folder, stock, has_spare_passes="gathers" in command)


def test_an_evaluation_after_rank_0_has_saved_the_last_step_alone_is_stock_torchruns(stage):
    command = [TRAINER, 'save_strategy="no"', "max_steps=10"]
    run_stock(stock := stage.folder / "stock", command, 2)
    trial = Trial(stage, command, 2)
    trial.train("ab")
    trial.finish()
    assert_same_run(trial.folder, stock)


@both
def test_prepared_changes_keep_the_run(stage, script):
    run_stock(stock := stage.folder / "stock", [script], 2)
    trial = Trial(stage, [script], 2)
    trial.launch("b")
    trial.set_pace(0.5)
    trial.train("a")
    assert trial.change("ab").lost == 0
    assert trial.change("b").lost == 0
    trial.finish()
    assert_same_run(trial.folder, stock)


@both
def test_what_a_fault_breaks_off_is_done_again_and_no_checkpoint_is_torn(stage, script):
    run_stock(stock := stage.folder / "stock", [script, "renamed"], 3)
    trial = Trial(stage, [script, "renamed"], 3)
    trial.train("abc")
    trial.lose("c", at="evaluating")
    assert trial.train("ab").lost == 0
    trial.lose("a", at="saving")
    assert trial.train("b", steps=3).lost == 0

    # The last node is lost as it saves, so only the checkpoint before that one is whole.
    trial.lose("b", at="saving")
    reached, saved = trial.steps("b")[-1][2], max(step for step, *_ in Notes(trial.folder).named("saving"))
    assert reached > saved >= 6
    assert not list(trial.folder.glob(f"out/.elasticjob/*/step-{reached:09d}.*.record"))
    trial.train("x")
    assert trial.steps("x")[0][2] == saved + 1
    trial.finish()
    assert_same_run(trial.folder, stock)
    assert names(trial.folder / "out") == names(stock / "out")


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".elasticjob")


@pytest.mark.parametrize(
    "command",
    [
        [TRAINER, *BY_EPOCH, "num_train_epochs=20", "per_device_train_batch_size=6", "bf16=true"],
        [LIGHTNING, "val_check_interval=1.0", "max_epochs=20", "accumulate_grad_batches=4", 'precision="bf16-mixed"'],
    ],
    ids=["trainer", "lightning"],
)
def test_a_change_where_an_evaluation_and_an_epochs_end_are_due_leaves_neither_out(stage, command):
    """Every step is an epoch, so a newcomer's first work is an evaluation. It has mixed precision too."""
    run_stock(stock := stage.folder / "stock", command, 2, SAMPLES="24")
    trial = Trial(stage, command, 2, SAMPLES="24")
    for pods in ("a", "ab"):
        trial.train(pods)
        trial.drain()
    trial.train("b")
    trial.finish()
    assert_same_run(trial.folder, stock, tolerance=1e-3)
    assert sorted(step for step, rank, *_ in Notes(trial.folder).named("epoch") if rank == 0) == list(range(1, 21))


@both
def test_a_script_can_ask_to_resume_from_a_checkpoint_that_stock_torchrun_wrote(stage, script):
    run_stock(
        stock := stage.folder / "stock", [script, *(["save_total_limit=9"] if script is TRAINER else ["keeps_all"])], 2
    )
    (checkpoint,) = stock.glob("out/*[-=]12*")
    trial = Trial(stage, [script, "unseeded"], 2, RESUME_FROM=str(checkpoint))
    trial.train("a")
    trial.finish()
    assert Notes(trial.folder).samples() == {step: found for step, found in Notes(stock).samples().items() if step > 12}
    if script is TRAINER:  # Lightning's own resuming repeats data, so it gives nothing to compare with
        # Not the first run's weights: a callback changes the optimizer as an epoch begins, and so at any resuming.
        run_stock(resumed := stage.folder / "resumed", [script, "unseeded", "stock"], 2, RESUME_FROM=str(checkpoint))
        assert_same_weights(trial.folder, resumed)


def test_callbacks_get_their_state_from_a_stock_checkpoint_if_the_script_asks_for_that(stage):
    command = [TRAINER, "dropout", "stops_early", "stock", 'metric_for_best_model="loss"', "save_total_limit=9"]
    command += ["restore_callback_states_from_checkpoint=true", "eval_steps=2"]
    run_stock(stock := stage.folder / "stock", command, 2)
    trial = Trial(stage, command, 2, RESUME_FROM=str(stock / "out/checkpoint-6"))
    trial.train("a")
    trial.finish()
    assert max(Notes(trial.folder).samples()) == max(Notes(stock).samples()) == 14


def test_an_error_at_the_end_of_a_resumed_epoch_fails_the_script(stage):
    trial = Trial(stage, [SCRIPTS / "odd_lightning.py", "dropout"], 2)
    trial.train("a")
    trial.suspend()
    (trial.folder / "raise").touch()
    trial.begin("x")
    outcome = stage.outcome("x")
    assert (outcome.result, "the epoch's end has failed" in outcome.traceback) == ("failed", True)


@both
def test_a_new_job_can_train_on_from_an_old_jobs_checkpoint_and_leaves_that_jobs_folder_alone(stage, script):
    old = Trial(stage, [script, "max_steps=12"], 2, name="old")
    old.train("a")
    old.finish()
    stage.stop("exit")
    assert stage.agents["a"].wait(60) == 0
    stage.stop("abort")
    stage.call("kv/txn", {"success": [etcd_gateway.delete(records.PROGRESS)]})  # a new job has a new etcd
    (checkpoint,), files = old.folder.glob("out/*[-=]12*"), names(old.folder / "out")
    new = Trial(stage, [script, "max_steps=20"], 2, RESUME_FROM=str(checkpoint))
    new.train("b")
    new.finish()
    assert [number for _, _, number in new.steps("b")] == list(range(13, 21))
    assert names(old.folder / "out") == files
    assert list(new.folder.glob("out/*[-=]18*"))


def test_frozen_weights_that_differ_are_handed_over(stage):
    trial = Trial(stage, [TRAINER, "lora", "unseeded"], 2)
    trial.train("a")
    trial.drain()
    trial.train("ab")
    trial.finish()
    first, second = (details for _, _, _, *details in Notes(trial.folder).named("frozen"))
    assert first == second


REFUSED = {
    "uneven batches": ([TRAINER, 'accelerator_config={"even_batches":false}'], "With even_batches off"),
    "a value sent while loading": ([TRAINER, "scatters"], "while it loads, which a later node could not repeat"),
    "a batch size by trial": ([TRAINER, "auto_find_batch_size=true"], "auto_find_batch_size would let each node"),
    "a release without a name": ([TRAINER, "lacks_a_name"], "has no _load_scaler. Use a release that"),
    "an unknown sampler": ([LIGHTNING, "use_distributed_sampler=false"], "the sampler RandomSampler"),
    "manual optimization": ([LIGHTNING, "manual"], "With manual optimization"),
    "another strategy": ([LIGHTNING, 'strategy="ddp_spawn"'], 'one process to a rank. Use strategy="ddp"'),
}


@pytest.mark.parametrize(("command", "cause"), REFUSED.values(), ids=REFUSED)
def test_what_cannot_be_made_exact_fails_before_the_first_step(stage, command, cause):
    trial = Trial(stage, command, 2)
    trial.begin("a")
    outcome = stage.outcome("a")
    assert (outcome.result, outcome.cause, trial.steps("a")) == ("failed", "unsupported", []), outcome.traceback
    assert cause in outcome.traceback
