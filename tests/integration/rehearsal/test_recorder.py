"""What a worker records, and what it changes. The recorder patches torch, so each script has a process of its own."""

import os
import subprocess
import sys

import pytest

from elasticjob.protocol.recording import LEAST_NOISE, Setup
from elasticjob.rehearsal.checks import distances
from elasticjob.rehearsal.recording import Recording, RecordingFolder

SCRIPT = """
import io, sys
from elasticjob.agent.boot.startup import after_import
from elasticjob.agent.recording import recorder
recorder.start(sys.argv[1], after_import)
import torch
from torch import nn
from elasticjob.training.frameworks.checks import probe

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.5, batch_first=True)
        self.lstm = nn.LSTM(4, 4, 2, dropout=0.5, batch_first=True)
        self.others = nn.Sequential(nn.Dropout1d(0.5), nn.AlphaDropout(0.5))
        self.scales = nn.ParameterList(torch.ones(()) for _ in range(70))
        self.register_buffer("count", torch.tensor(7))

    def forward(self, x):
        x = nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
        return self.others(self.lstm(self.layer(torch.dropout(x, 0.5, True)))[0])

@torch.jit.script
def still_compiles(x):
    return nn.functional.dropout(x, 0.5)

torch.manual_seed(0)
model, batch = Model(), torch.randn(6, 3, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=100)
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)

def closure():
    optimizer.zero_grad()
    (loss := model(batch).square().mean()).backward()
    return loss

for step in range(3):
    probe.is_probing = True
    closure()
    probe.is_probing = False
    loss = optimizer.step(closure=closure)
    plateau.step(1.0)
    saved = {"model": model.state_dict(), "loss": loss, "rng": torch.get_rng_state(), "more": [batch]}
    torch.save(saved, io.BytesIO())
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The steps of an undisturbed run, and of its control run."""

    def steps(setup):
        (script := tmp_path_factory.mktemp("run") / "train.py").write_text(SCRIPT)
        folder, recording = RecordingFolder(script.with_name("recording"), setup), Recording()
        subprocess.run(
            [sys.executable, script, folder.path], env=os.environ | {"RANK": "0", "WORLD_SIZE": "1"}, check=True
        )
        recording.add(folder.new_records())
        recording.add_saves(folder.new_saves(), has_finished=False)
        return recording.steps

    return steps(Setup()), steps(Setup(adds_noise=True))


def test_no_kind_of_dropout_draws_a_number(runs):
    assert {(step.first.has_dropout, step.first.has_random_layers) for step in runs[0]} == {(True, False)}


def test_a_scheduler_is_seen_although_it_does_not_initialize_its_base_class(runs):
    assert [step.first.schedulers for step in runs[0]] == [{"ReduceLROnPlateau": count} for count in range(3)]


def test_the_passes_of_an_adapters_check_are_no_samples(runs):
    assert [len(step.contents) for step in runs[0]] == [6, 6, 6]


def test_a_save_has_the_tensors_that_do_not_depend_on_the_ranks(runs):
    first, _, last = runs[0]
    assert first.saved["model.count []"] == [[7]]
    assert [name for name in first.saved if not name.startswith("model.")] == ["more.0 [6, 3, 4]"]
    assert not last.saved, "the run may have been stopped while it saved"


def test_every_one_of_many_parameters_is_sampled_and_named(runs):
    first = runs[0][0]
    tensors = first.by_tensor(first.weights)
    assert (len(tensors), sum(map(len, tensors.values()))) == (90, len(first.weights))
    assert len(tensors["parameter 0 [12, 4] of SGD's group 0"]) == 16
    assert tensors["parameter 89 [] of SGD's group 0"] == [1]


def test_a_control_run_has_noise_even_in_the_gradients_of_a_closure(runs):
    (first, *_), (control, *_) = runs
    assert LEAST_NOISE / 2 < distances.drift(first.weights_before, first.weights, control.weights) < LEAST_NOISE
