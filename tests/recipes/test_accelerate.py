"""`accelerate launch` as a job's command, and an Accelerator under the library."""

import pytest

from tests.support.api import ROOT
from tests.support.frameworks.same_run import SCRIPTS, Notes, assert_same_weights, observed, run_stock
from tests.support.frameworks.trial import Trial

SCRIPT = SCRIPTS / "with_accelerate.py"
CONFIG = """
compute_environment: LOCAL_MACHINE
distributed_type: {kind}
use_cpu: {use_cpu}
num_machines: 2
num_processes: 4
machine_rank: 0
mixed_precision: bf16
"""


def test_an_accelerator_has_the_right_rank_size_and_schedule_in_every_round(stage):
    paths = observed(stock := stage.folder / "stock")["PYTHONPATH"]
    run_stock(stock, [SCRIPT], 1, PYTHONPATH=f"{paths}:{ROOT / 'operator'}")
    trial = Trial(stage, [SCRIPT], nodes=0)
    for pods in ("a", "abc", "bc"):
        trial.train(pods)
        trial.drain()
    trial.train("c")
    trial.finish()
    places = sorted((step, *place[:3]) for step, _, _, *place in Notes(trial.folder).named("entered"))
    assert [place for _, *place in places] == [[rank, size, rank == 0] for size in (1, 3, 2, 1) for rank in range(size)]
    assert_same_weights(trial.folder, stock)


@pytest.mark.parametrize(
    ("launcher", "config", "procs"),
    [
        (["accelerate", "launch"], None, 1),
        (["python", "-m", "accelerate.commands.launch"], {"kind": "MULTI_CPU", "use_cpu": "true"}, 2),
        (["accelerate", "launch"], {"kind": "MULTI_GPU", "use_cpu": "false"}, 2),
    ],
    ids=["with no config", "as a module, for CPUs", "for GPUs"],
)
def test_accelerate_launch_makes_one_training_of_all_pods(stage, launcher, config, procs):
    flags = ["--config_file", stage.write("config.yaml", CONFIG.format(**config))] if config else []
    trial = Trial(stage, [*flags, SCRIPT], nodes=0, launcher=launcher)
    trial.train("ab")
    trial.finish()
    places = sorted(place for _, _, _, *place in Notes(trial.folder).named("entered"))
    assert places == [[rank, 2 * procs, rank == 0, "bf16" if config else "no"] for rank in range(2 * procs)]
