"""With no `resizePolicy` and the real rules, a Trainer or Lightning script ends with stock torchrun's weights."""

import csv
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.frameworks.same_run import SCRIPTS, assert_same_weights, observed, run_stock
from tests.support.jobs.local import local_job

TRAINER, LIGHTNING = str(SCRIPTS / "odd_trainer.py"), str(SCRIPTS / "odd_lightning.py")
PATIENCE = 400
pytestmark = pytest.mark.timeout(900)


@contextmanager
def job_beside_stock(folder, command, pace=0.3, **spec):
    """Yields a job of two nodes. Afterwards it must succeed with no failure, and with stock torchrun's weights."""
    variables, stock = observed(ours := folder / "ours"), folder / "stock"
    (ours / "pace").write_text(str(pace))
    words = [sys.executable, "-m", "torch.distributed.run", *command]
    with local_job(
        ours, variables, words, **{"minNodes": 1, "maxNodes": 2, "heartbeatTimeoutSeconds": 60} | spec
    ) as job:
        yield job
        job.order("pace", "0")
        job.until(lambda: job.status.get("completionTime"), "the job's end", PATIENCE)
        assert (job.status["state"], job.status["failures"]) == ("Succeeded", 0), job.explain()
    assert (ours / "whole-weights.pt").exists(), "the script's rank 0 has saved its model"
    run_stock(stock, command, nodes=2)
    assert_same_weights(ours, stock)


def until_step(job, number, nodes, mode):
    """Returns the members, once the latest round has that size and has taken a step that late."""

    def has_come():
        status = job.status
        assert not status.get("completionTime"), job.explain()
        members, is_there = job.members(status), (status["nodes"], status.get("resizeMode")) == (nodes, mode)
        steps = job.steps(members[0]) if is_there and status["history"][-1].get("firstStepTime") else []
        return steps and steps[-1].number >= number and members

    return job.until(has_come, f"step {number} on {nodes} nodes", PATIENCE)


def suspend_and_resume(job):
    job.edit(suspend=True)
    job.until(lambda: not job.running_pods, "the pods to go", PATIENCE)
    job.edit(suspend=False)


def grow_and_lose_rank_0(job):
    until_step(job, 2, nodes=1, mode="SameRun")
    job.edit(replicas=2)
    first, _ = until_step(job, 3, nodes=2, mode="SameRun")
    job.make_room_for(1)
    job.kill_pod(first)


def verdicts(job):
    return [entry.get("verdict") for entry in job.status["history"]]


@pytest.mark.parametrize("command", [[TRAINER, "counts"], [LIGHTNING, "namesake"]], ids=["trainer", "lightning"])
def test_a_job_that_starts_small_grows_and_loses_rank_0_is_the_run_of_the_full_size(tmp_path, command):
    """Each script keeps its rank in a constant.

    Trainer's has its own optimizer and scheduler, a submodule that counts its calls, and a schedule that counts by the
    world size. It logs at every step.
    """
    with job_beside_stock(tmp_path, [*command, "dropout"], pace=1, replicas=1) as job:
        grow_and_lose_rank_0(job)
        job.until(lambda: job.status["nodes"] == 1, "the survivor's round", PATIENCE)
        assert job.condition("Resizable")["status"] == "True"
    assert (verdicts(job)[0], "RankZeroMoved" in verdicts(job)) == ("FrameworkFound", True)
    assert not any(entry.get("stepsLost") for entry in job.status["history"])


@pytest.mark.parametrize("command", [[TRAINER, "evaluates"], [LIGHTNING, "totals"]], ids=["trainer", "lightning"])
def test_evaluations_of_the_scripts_own_making_are_those_of_the_full_size(tmp_path, command):
    """Trainer's has its own `evaluate`, BatchNorm and seeds by rank. Lightning's has its own sampler and metric."""
    with job_beside_stock(tmp_path, [*command, "dropout"], pace=0, replicas=1) as job:
        job.until_condition("Succeeded", timeout=PATIENCE)
        assert (job.status["resizeMode"], {entry["nodes"] for entry in job.status["history"]}) == ("SameRun", {1})


def test_a_validation_that_a_loss_breaks_off_leaves_nothing_in_the_scripts_lists(tmp_path):
    with job_beside_stock(tmp_path, [LIGHTNING, "stalls", "dropout"]) as job:
        first, _ = until_step(job, 1, nodes=2, mode="SameRun")
        job.until((tmp_path / "ours/stalled").exists, "the second validation", PATIENCE)
        job.make_room_for(1)
        job.kill_pod(first)
    assert job.status["resizeMode"] == "SameRun"


WITH_TENSORS = {
    "a reference model": [TRAINER, "reference", "dropout", "weighted"],
    "an average in checkpoint hooks": [LIGHTNING, "average", "keeps", "dropout", "weighted"],
    "an average in a callback's checkpoint hooks": [LIGHTNING, "ema", "dropout"],
}


@pytest.mark.parametrize("command", WITH_TENSORS.values(), ids=WITH_TENSORS)
def test_tensors_that_hooks_change_reach_a_newcomer_and_outlast_a_suspension(tmp_path, command):
    with job_beside_stock(tmp_path, command, replicas=1) as job:
        until_step(job, 8, nodes=1, mode="SameRun")
        job.order("pace", "2")
        job.edit(replicas=2)
        first, _ = until_step(job, 9, nodes=2, mode="SameRun")
        job.order("pace", "0.3")
        job.make_room_for(1)
        job.kill_pod(first)
        until_step(job, 22, nodes=1, mode="SameRun")
        suspend_and_resume(job)
    assert (job.status["resizeMode"], any(e.get("stepsLost") for e in job.status["history"])) == ("SameRun", False)


@pytest.mark.parametrize("command", WITH_TENSORS.values(), ids=WITH_TENSORS)
def test_a_job_that_is_held_within_an_epoch_keeps_its_order_its_dropout_and_its_tensors(tmp_path, command):
    with job_beside_stock(tmp_path, [*command, "draws_late"], pace=0, replicas=1) as job:
        assert "A hook draws" in job.until_condition("Resizable", status="False", timeout=PATIENCE)["message"]
    assert job.status["history"][-1]["stepsLost"] < 5


READ_BY_CHANCE = {
    "a batch that was read ahead": [TRAINER, "masks"],
    "trainer's persistent workers": [TRAINER, "masks", "workers", "persistent"],
    "an evaluation's persistent workers": [TRAINER, "evaluates", "own_buffers", "workers", "persistent"],
    "lightning's persistent workers": [LIGHTNING, "masks", "persistent", "peeks", "weighted", "normalizes"],
}


@pytest.mark.parametrize("command", READ_BY_CHANCE.values(), ids=READ_BY_CHANCE)
def test_a_job_that_is_held_late_and_then_suspended_draws_what_stock_torchrun_draws(tmp_path, command):
    with job_beside_stock(tmp_path, [*command, "dropout", "draws_late"], pace=0.1, replicas=1) as job:
        assert "A hook draws" in job.until_condition("Resizable", status="False", timeout=PATIENCE)["message"]
        job.order("pace", "0.5")
        until_step(job, 14, nodes=2, mode="Held")
        assert job.status["history"][-1]["stepsLost"] < 5
        suspend_and_resume(job)


WITH_BATCH_NORM = {
    "trainer": [TRAINER, "evaluates", "often"],
    "trainer, with no broadcast": [TRAINER, "evaluates", "own_buffers"],
    "lightning, with an average": [LIGHTNING, "normalizes", "averages"],
    "lightning, with a hook that writes them": [LIGHTNING, "normalizes", "writes_statistics"],
}


@pytest.mark.parametrize("command", WITH_BATCH_NORM.values(), ids=WITH_BATCH_NORM)
def test_each_ranks_batch_statistics_outlast_a_growth_a_lost_rank_0_and_a_suspension(tmp_path, command):
    with job_beside_stock(tmp_path, [*command, "dropout"], pace=1.5, replicas=1) as job:
        grow_and_lose_rank_0(job)
        job.order("pace", "0.5")
        until_step(job, 4, nodes=1, mode="SameRun")
        suspend_and_resume(job)
    assert (job.status["resizeMode"], any(e.get("stepsLost") for e in job.status["history"])) == ("SameRun", False)


def test_a_script_that_seeds_by_rank_takes_its_first_step_at_the_full_size(tmp_path):
    with job_beside_stock(tmp_path, [LIGHTNING, "dropout", "seeds_by_rank"], replicas=1) as job:
        found = job.until_condition("Resizable", status="False", reason="LoadsAtFullSize", timeout=PATIENCE)
        assert "seeds each rank differently while it loads" in found["message"]
        until_step(job, 2, nodes=1, mode="SameRun")


def test_what_the_sanity_check_leaves_comes_from_the_full_size_and_reaches_later_nodes(tmp_path):
    with job_beside_stock(tmp_path, [LIGHTNING, "dropout", "weighs_by_sanity"], pace=1, replicas=1) as job:
        found = job.until_condition("Resizable", status="False", reason="LoadsAtFullSize", timeout=PATIENCE)
        assert "sanity check changes Weighed.factor" in found["message"]
        grow_and_lose_rank_0(job)
        until_step(job, 4, nodes=1, mode="SameRun")
        suspend_and_resume(job)
    assert job.status["resizeMode"] == "SameRun"


def test_the_sanity_check_is_of_the_full_size_again_if_all_nodes_are_lost_before_a_checkpoint(tmp_path):
    with job_beside_stock(tmp_path, [LIGHTNING, "weighs_by_sanity", "by_epoch"], pace=1) as job:
        until_step(job, 2, nodes=2, mode="SameRun")
        job.lose_all_nodes()
    assert (job.status["resizeMode"], "Held" in verdicts(job)) == ("SameRun", True)


def test_what_the_sanity_check_leaves_outlasts_a_held_jobs_suspension(tmp_path):
    with job_beside_stock(tmp_path, [LIGHTNING, "manual", "weighs_by_sanity"]) as job:
        until_step(job, 3, nodes=2, mode="Held")
        suspend_and_resume(job)


@pytest.mark.parametrize("how", ["instead", "as_well"])
def test_an_evaluation_loop_of_the_scripts_own_holds_the_job(tmp_path, how):
    with job_beside_stock(tmp_path, [TRAINER, "evaluates", "own_evaluation", how], pace=0, replicas=1) as job:
        found = job.until_condition("Resizable", status="False", reason="Held", timeout=PATIENCE)
        assert "An evaluation has a loop or a DataLoader of its own" in found["message"]


def test_a_loss_with_each_ranks_own_mean_begins_at_the_full_size_and_keeps_the_means_when_it_is_held(tmp_path):
    with job_beside_stock(tmp_path, [TRAINER, "centers", "draws_late", "dropout"], replicas=1) as job:
        found = job.until_condition("Resizable", status="False", reason="LoadsAtFullSize", timeout=PATIENCE)
        assert "work out its first Centered.offset" in found["message"]
        found = job.until_condition("Resizable", status="False", reason="Held", timeout=PATIENCE)
        assert "A hook draws" in found["message"]


BY_RANK = {
    "cuts": "have loaded different samples",
    "keeps_a_half": "have loaded different samples",
    "weighs": "keeps for itself (Model.weight",
    "shifts": "A collator uses Collator.shift",
}


@pytest.mark.parametrize(("feature", "cause"), BY_RANK.items(), ids=BY_RANK)
def test_what_is_set_up_by_rank_holds_a_job_before_a_single_node_takes_a_step(tmp_path, feature, cause):
    with job_beside_stock(tmp_path, [TRAINER, feature, "dropout"], pace=0, replicas=1) as job:
        assert cause in job.until_condition("Resizable", status="False", reason="Held", timeout=PATIENCE)["message"]
    assert [entry["nodes"] for entry in job.status["history"] if entry.get("firstStepTime")] == [2]


def test_a_layer_that_is_unfrozen_after_ddp_was_made_holds_the_job(tmp_path):
    with job_beside_stock(tmp_path, [TRAINER, "unfreezes", "dropout"], pace=0, replicas=1) as job:
        found = job.until_condition("Resizable", status="False", reason="Held", timeout=PATIENCE)
        assert "Each rank trains its own copy of a parameter" in found["message"]


def test_steps_on_one_nodes_data_are_taken_again_once_a_second_node_shows_other_data(tmp_path):
    with job_beside_stock(tmp_path, [TRAINER, "has_its_own_disk", "dropout"], pace=1, replicas=1) as job:
        until_step(job, 5, nodes=1, mode="SameRun")
        job.edit(replicas=2)
        job.until_condition("Resizable", status="False", reason="Held", timeout=PATIENCE)


def test_a_script_that_loads_only_beside_a_real_rank_0_takes_its_first_step_at_the_full_size(tmp_path):
    with job_beside_stock(tmp_path, [TRAINER, "needs_rank_0", "dropout"], replicas=1) as job:
        found = job.until_condition("Resizable", status="False", reason="LoadsAtFullSize", timeout=PATIENCE)
        assert "ends before its training when it is loaded once more, as rank 1" in found["message"]
        until_step(job, 2, nodes=1, mode="SameRun")


def test_streams_that_keep_their_place_in_an_attribute_or_are_split_once_give_each_rank_its_share(tmp_path):
    with job_beside_stock(tmp_path, [LIGHTNING, "cursor", "streams_validation", "dropout"], pace=1) as job:
        until_step(job, 1, nodes=2, mode="SameRun")
        job.edit(replicas=1)
        until_step(job, 5, nodes=1, mode="SameRun")
    assert job.status["resizeMode"] == "SameRun"


def test_a_stream_with_uneven_shares_is_held_and_resumes_only_where_the_ranks_were_in_step(tmp_path):
    with job_beside_stock(tmp_path, [LIGHTNING, "cursor", "uneven", "dropout"], pace=0.5) as job:
        until_step(job, 13, nodes=2, mode="Held")
        assert "have different lengths" in job.condition("Resizable")["message"]
        suspend_and_resume(job)


@pytest.mark.parametrize(
    ("more", "nodes", "mode"),
    [(["splits_by_the_day"], 1, "SameRun"), (["splits_by_chance"], 2, "Held")],
    ids=["small", "held"],
)
def test_a_job_does_not_resume_with_another_split_of_its_data(tmp_path, more, nodes, mode):
    variables = observed(tmp_path)
    words = [sys.executable, "-m", "torch.distributed.run", LIGHTNING, *more]
    (tmp_path / "pace").write_text("0.3")
    with local_job(tmp_path, variables, words, minNodes=1, maxNodes=2, replicas=1) as job:
        until_step(job, 3, nodes=nodes, mode=mode)
        (tmp_path / "next-day").touch()
        suspend_and_resume(job)
        assert "training data has other samples" in job.until_condition("SettingsChanged", timeout=PATIENCE)["message"]


@pytest.mark.parametrize("words", [["broadcasts"], ["broadcasts", "gathers"]], ids=" and ".join)
def test_collectives_while_loading_are_replayed_for_a_newcomer_and_a_new_rank_0(tmp_path, words):
    with job_beside_stock(tmp_path, [TRAINER, "dropout", *words], pace=1, replicas=1) as job:
        grow_and_lose_rank_0(job)
    assert job.status["resizeMode"] == "SameRun"
    assert ("Held" in verdicts(job)) == ("gathers" in words), "a gather needs all ranks once"


def test_a_callback_that_only_rank_0_adds_logs_every_step_when_rank_0_moves(tmp_path):
    with job_beside_stock(tmp_path, [TRAINER, "logs", "dropout"], minNodes=1) as job:
        first, _ = until_step(job, 3, nodes=2, mode="SameRun")
        job.make_room_for(1)
        job.kill_pod(first)
    ours, stock = (set((tmp_path / run / "logged").read_text().split()) for run in ("ours", "stock"))
    assert (ours, job.status["resizeMode"], verdicts(job).count("RankZeroMoved")) == (stock, "SameRun", 1)


def test_lightning_keeps_one_log_when_rank_0_moves_and_through_a_suspension(tmp_path):
    with job_beside_stock(tmp_path, [LIGHTNING, "dropout"]) as job:
        first, _ = until_step(job, 3, nodes=2, mode="SameRun")
        job.make_room_for(1)
        job.kill_pod(first)
        until_step(job, 15, nodes=1, mode="SameRun")
        suspend_and_resume(job)
    ours, stock = (
        {
            log.parent.name: [row["step"] for row in csv.DictReader(log.read_text().splitlines()) if row["loss_step"]]
            for log in (tmp_path / run).glob("out/lightning_logs/*/metrics.csv")
        }
        for run in ("ours", "stock")
    )
    assert (list(ours), len(stock["version_0"])) == (["version_0"], 40)
    assert len(set(stock["version_0"]) - set(ours["version_0"])) <= 1, "only the step of the kill may lack its row"


def test_a_new_job_that_asks_for_the_latest_checkpoint_and_has_none_fails_as_under_stock_torchrun(tmp_path):
    words = [sys.executable, "-m", "torch.distributed.run", TRAINER, "resumes"]
    with local_job(
        tmp_path, observed(tmp_path), words, minNodes=1, maxNodes=1, failurePolicy={"backoffLimit": 0}
    ) as job:
        job.until_condition("Failed", timeout=PATIENCE)
        assert "has no checkpoint" in job.status["lastFailure"]["message"]
        assert not list((tmp_path / "steps").iterdir())


def test_a_script_that_catches_that_error_and_begins_is_resized(tmp_path):
    with job_beside_stock(tmp_path, [TRAINER, "resumes", "or_begins", "dropout"], pace=0, replicas=1) as job:
        job.until_condition("Succeeded", timeout=PATIENCE)
        assert job.status["resizeMode"] == "SameRun"


def test_a_trainer_with_its_own_optimizer_has_stocks_schedule_with_no_change_of_nodes(tmp_path):
    with job_beside_stock(tmp_path, [TRAINER], pace=0, minNodes=2) as job:
        job.until_condition("Succeeded", timeout=PATIENCE)
        assert job.status["resizeMode"] == "SameRun"


def test_lightnings_progress_bar_with_dropout_and_a_synced_metric_needs_no_second_start(tmp_path):
    with job_beside_stock(tmp_path, [LIGHTNING, "dropout"], pace=0, minNodes=2) as job:
        job.until_condition("Succeeded", timeout=PATIENCE)
        assert (verdicts(job), job.status["resizeMode"], job.status["resizedBy"]) == (
            ["Succeeded"],
            "SameRun",
            "InPlace",
        )


HELD = {
    "a sampler with a generator of its own": (
        [TRAINER, "weighted", "dropout", "hooks", "collator"],
        "changes Collator.count",
    ),
    "a collator that counts in a worker": ([TRAINER, "collator", "workers", "dropout"], "changes Collator.count"),
    "a collator that counts a stream": ([TRAINER, "collator", "stream", "dropout"], "changes Collator.count"),
    "a stream that Lightning reads ahead": ([LIGHTNING, "collator", "stream", "dropout"], "draws from the torch"),
    "a loss that gathers": ([TRAINER, "negatives"], "has a collective, at odd_trainer.py"),
    "a reference model": ([TRAINER, "reference", "negatives"], "has a collective"),
    "a sampler that draws globally": (
        [LIGHTNING, "weighted", "dropout", "hooks", "collator"],
        "changes Collator.count",
    ),
    "an average, saved by epoch": ([LIGHTNING, "average", "by_epoch", "manual"], "With manual optimization"),
    "an average, saved by step": ([LIGHTNING, "average", "manual"], "With manual optimization"),
    "an average in checkpoint hooks": ([LIGHTNING, "average", "keeps", "collator"], "changes Collator.count"),
}


@pytest.mark.parametrize(("command", "cause"), HELD.values(), ids=HELD)
def test_a_held_job_goes_through_a_loss_and_a_suspension_to_stock_torchruns_weights(tmp_path, command, cause):
    with job_beside_stock(tmp_path, command, minNodes=2) as job:
        first, _ = until_step(job, 14, nodes=2, mode="Held")
        assert (job.condition("Resizable")["status"], cause in job.condition("Resizable")["message"]) == ("False", True)
        job.edit(min_nodes=1, replicas=1)
        job.kill_pod(first)
        job.until(lambda: first not in job.members() and job.status["nodes"], "the next round", PATIENCE)
        until_step(job, 22, nodes=2, mode="Held")
        assert job.status["history"][-1]["stepsLost"] < 10
        suspend_and_resume(job)
        job.order("pace", "0")
        job.until_condition("Succeeded", timeout=PATIENCE)
        assert not job.status["history"][-1].get("stepsLost")
        assert {entry["nodes"] for entry in job.status["history"]} == {2}


UNDISTURBED = {
    "two backward passes": ([TRAINER, "sharpness"], "two backward passes"),
    "a loss that goes by a kept rank": ([TRAINER, "by_rank"], "keeps for itself (RANK"),
    "a loss that goes by a hook's look at the batch": ([LIGHTNING, "scales_by_batch"], "itself (Module.scale"),
    "a plateau of each rank's own value": ([LIGHTNING, "monitors_own"], "covers only one rank's samples"),
    "a best checkpoint by the training loss": ([LIGHTNING, "keeps_the_best"], "is chosen by loss"),
    "trainer's evaluation, masked in persistent workers": (
        [TRAINER, "evaluates", "masks", "workers", "persistent", "dropout"],
        "persistent workers draw",
    ),
    "a validation that is masked in persistent workers": (
        [LIGHTNING, "masks", "masks_all", "persistent", "dropout"],
        "persistent workers draw",
    ),
    "a generator of a validation's persistent workers": (
        [LIGHTNING, "noisy_validation", "persistent"],
        "persistent workers draw",
    ),
    "a communication hook": ([TRAINER, "compresses", "dropout"], "has a communication hook"),
    "a parameter that DDP ignores": ([LIGHTNING, "ignores", "dropout"], "leaves some parameters to each rank"),
    "a batch size by trial": ([TRAINER, "finds_batch_size"], "auto_find_batch_size"),
    "a scatter while it loads": ([TRAINER, "scatters"], "scatter_object_list"),
    "a stream that is masked in the training process": (
        [TRAINER, "stream", "masks", "dropout"],
        "draws from the torch",
    ),
    "a stream that keeps its rank": ([LIGHTNING, "stream"], "does not ask for its rank"),
    "a strategy that starts its own processes": ([LIGHTNING, "forks"], "one process to a rank"),
    "a second training": ([TRAINER, "twice"], "trains a second time"),
    "a second training, with the first skipped once it is done": ([TRAINER, "twice", "skips"], "a second time"),
    "an error that only the adapter brings about": ([TRAINER, "needs_stock"], "TypeError: this is not the loader"),
    "a plateau of the training loss, and a bare except": (
        [LIGHTNING, "monitors_training", "catches_all"],
        "logged in training",
    ),
}


@pytest.mark.parametrize(("command", "cause"), UNDISTURBED.values(), ids=UNDISTURBED)
def test_a_script_that_stock_torchrun_runs_is_held_and_never_failed(tmp_path, command, cause):
    with job_beside_stock(tmp_path, command, pace=0, replicas=1, failurePolicy={"backoffLimit": 0}) as job:
        assert cause in job.until_condition("Resizable", status="False", timeout=PATIENCE)["message"]


def test_a_resizable_job_that_loses_every_node_does_not_resume_from_its_own_weights_alone(tmp_path):
    with job_beside_stock(tmp_path, [TRAINER, "weights_only"], minNodes=2) as job:
        for member in until_step(job, 6, nodes=2, mode="SameRun"):
            job.kill_pod(member)
        job.order("pace", "0")
    assert job.status["resizeMode"] == "SameRun"


@pytest.mark.parametrize(
    ("script", "cause"),
    [(TRAINER, "args.learning_rate"), (LIGHTNING, "lr is 0.04, but was 0.02")],
    ids=["trainer, in a loop", "lightning"],
)
def test_a_resizable_job_does_not_resume_with_a_rate_that_was_edited_in_a_suspension(tmp_path, script, cause):
    variables, copy = observed(ours := tmp_path / "ours"), tmp_path / "train.py"
    copy.write_text(source := Path(script).read_text())
    (ours / "pace").write_text("0.3")
    words = [sys.executable, "-m", "torch.distributed.run", str(copy)]
    with local_job(ours, variables, words, minNodes=1, maxNodes=1, failurePolicy={"backoffLimit": 0}) as job:
        until_step(job, 3, nodes=1, mode="SameRun")
        job.edit(suspend=True)
        job.until(lambda: not job.running_pods, "the pods to go", PATIENCE)
        copy.write_text(source.replace("0.02,", "0.04,"))
        job.edit(suspend=False)
        assert cause in job.until_condition("SettingsChanged", timeout=PATIENCE)["message"]
        assert (job.condition("Failed"), job.status["resizeMode"]) == ({}, "SameRun")


def test_ranks_that_each_prepare_a_part_of_the_data_all_load_once_before_the_job_shrinks(tmp_path):
    with job_beside_stock(tmp_path, [TRAINER, "parts"], replicas=1) as job:
        job.until_condition("Resizable", status="False", reason="LoadsAtFullSize", timeout=PATIENCE)
        until_step(job, 2, nodes=1, mode="SameRun")
        assert [entry["nodes"] for entry in job.status["history"]] == [1, 1, 2, 1]
