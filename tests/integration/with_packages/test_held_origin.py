"""A held Trainer job that is lost in its first save goes back to the earlier job's checkpoint that it began from."""

import os
import subprocess
import sys

from tests.support.api import ROOT

SCRIPT = """
import itertools, torch, transformers
from elasticjob.training.frameworks import loading
from elasticjob.training.frameworks.held import checkpoints
from elasticjob.training.frameworks.trainer import held

class Model(torch.nn.Linear):
    def forward(self, x):
        print("step", trainer.state.global_step + 1)
        return {"loss": super().forward(x).square().mean()}

def train(steps, is_lost=False):
    global trainer
    arguments = transformers.TrainingArguments("out", max_steps=steps, save_steps=2, use_cpu=True, report_to=[])
    trainer = transformers.Trainer(Model(1, 1), arguments, train_dataset=[{"x": torch.ones(1)}] * 64)
    if is_lost:
        trainer._save_rng_state = lambda _: 1 / 0
    checkpoints._trainings = itertools.count()  # as in a new process
    trainer.train(resume_from_checkpoint=steps > 2)

train(2)
held.adapt(transformers.trainer)
try:
    train(4, is_lost=True)
except ZeroDivisionError:
    loading.steps_taken = 2
    train(4)
"""


def test_it_resumes_neither_from_the_torn_one_nor_from_step_0(tmp_path):
    env = os.environ | {"PYTHONPATH": f"{ROOT / 'operator'}:{os.environ['FRAMEWORKS']}", "ELASTICJOB_RUN_ID": "run"}
    (tmp_path / "train.py").write_text(SCRIPT)
    output = subprocess.check_output([sys.executable, "train.py"], cwd=tmp_path, env=env, text=True)
    assert [int(line.split()[1]) for line in output.splitlines() if line.startswith("step")] == [1, 2, 3, 4, 3, 4]
