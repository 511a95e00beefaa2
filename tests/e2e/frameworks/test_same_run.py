"""A Trainer or Lightning script that knows nothing of elasticjob is the same run through any change, by default."""

import signal

import pytest

from tests.support.frameworks import on_cluster
from tests.support.frameworks.same_run import SCRIPTS, assert_same_run, run_stock

SAMPLES = {"SAMPLES": "1006"}
RUNS = {
    "transformers": (["with_trainer.py", "num_train_epochs=2", "eval_steps=20", "save_steps=20"], 168),
    "lightning": (["with_lightning.py", "max_epochs=3", "num_nodes=3", "val_check_interval=0.25"], 168),
}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("framework", RUNS)
def test_a_shrink_a_growth_a_lost_rank_0_and_a_suspension_give_stock_torchruns_run(cluster, framework, tmp_path):
    (script, *arguments), total = RUNS[framework]
    spec = {"minNodes": 1, "heartbeatTimeoutSeconds": 20}
    job = on_cluster.run(cluster, SCRIPTS / script, *arguments, pace=1.5, variables=SAMPLES, **spec)
    job.until_training(3, timeout=300)
    job.edit(replicas=2)
    first, survivor = job.until_training(2)
    job.edit(replicas=3)
    job.until_training(3, timeout=300)
    assert [job.status[name] for name in ("framework", "fullNodes", "resizeMode")] == [framework, 3, "SameRun"]

    cluster.lend(job.node_of(first), room=False)  # a replacement would only spend the test's time on its imports
    cluster.delete_pod(job, first, grace=0)
    cluster.signal(first, signal.SIGKILL)
    assert job.until_training(2)[0] == survivor
    assert len({step.pid for step in job.steps(survivor)}) == 1

    job.edit(suspend=True, replicas=1)
    job.until(lambda: not job.children("pods"), "every pod to go")
    job.order("pace", "0")
    job.edit(suspend=False)
    run_stock(tmp_path, [SCRIPTS / script, *arguments], nodes=3, **SAMPLES)
    job.until_condition("Succeeded", timeout=300)

    status = job.status
    assert (status["failures"], status["progress"]["step"], status["progress"]["total"]) == (0, total, total)
    assert {entry.get("stepsLost", 0) for entry in status["history"]} == {0}
    assert not job.events("ResizedByRestart") + job.events("CheckpointFolderUnusable") + job.events("PartsDifferByRank")
    assert_same_run(job.folder, tmp_path)


def test_under_in_place_a_script_with_a_loop_of_its_own_fails_before_its_first_step_and_is_not_retried(cluster):
    job = cluster.run(minNodes=1, maxNodes=2, replicas=1, resizePolicy="InPlace", gloo=True)
    failed = job.until_condition("Failed", reason="UnsupportedScript")
    assert "while it loads" in failed["message"]
    assert (job.status["round"], job.total_steps()) == (1, 0)
