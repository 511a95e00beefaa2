"""Compares a run through changes with stock torchrun's, undisturbed, at the full size."""

import json
import os
import subprocess
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import torch

from tests.support.agents import BIN
from tests.support.servers import free_port

SCRIPTS = Path(__file__).with_name("scripts")
OBSERVER = Path(__file__).with_name("observer")
_NOT_COMPARED = ("batch", "evaluating", "saving", "begin", "after", "frozen", "imported", "read")


def observed(folder, **more):
    """The variables for a script whose steps, notes and weights go to that folder."""
    (folder / "steps").mkdir(parents=True, exist_ok=True)
    paths = f"{OBSERVER}:{os.environ['FRAMEWORKS']}"
    return {"OBSERVED": str(folder), "PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "HOME": str(folder)} | more


def run_stock(folder, command, nodes, procs=1, **variables):
    """Runs a script under torchrun alone, with one agent for each node."""
    flags = [
        f"--nnodes={nodes}",
        f"--nproc-per-node={procs}",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    env = os.environ | observed(folder, GLOO_SOCKET_IFNAME="lo", IS_BASELINE="1", **variables)
    with (folder / "log").open("w") as log:
        agents = [
            subprocess.Popen(
                [BIN / "torchrun", *flags, f"--node-rank={rank}", *command], env=env, stdout=log, stderr=log, cwd=folder
            )
            for rank in range(nodes)
        ]
        assert [agent.wait() for agent in agents] == [0] * nodes, (folder / "log").read_text()[-5000:]


class Notes:
    """What the processes of one run have written with `notes.note`."""

    def __init__(self, folder):
        files = sorted((folder / "notes").iterdir())
        self.by_process = [list(map(json.loads, file.read_text().splitlines())) for file in files]

    def named(self, name):
        return [note[1:] for notes in self.by_process for note in notes if note[0] == name]

    def samples(self):
        """By step, those of the attempt that got furthest. A fault breaks one off, and the next round makes another."""
        attempts = defaultdict(lambda: defaultdict(list))
        for step, _, port, samples in self.named("batch"):
            attempts[step][port] += samples
        return {step: sorted(max(found.values(), key=len)) for step, found in attempts.items()}

    def facts(self):
        """All other notes, with their details from every rank and attempt."""
        facts = defaultdict(list)
        for name, step, _, _, *details in (note for notes in self.by_process for note in notes):
            if name not in _NOT_COMPARED:
                facts[name, step].append(details)
        return facts


def assert_same_weights(folder, stock, tolerance=1e-5):
    weights, expected = (torch.load(max(place.glob("*weights.pt"))) for place in (folder, stock))
    torch.testing.assert_close(weights, expected, rtol=0, atol=tolerance)


def assert_same_run(folder, stock, tolerance=1e-5, has_spare_passes=False):
    """The same samples, totals, learning rates, logs, evaluations and weights, and one beginning and end."""
    ours, theirs = Notes(folder), Notes(stock)
    as_compared = set if has_spare_passes else list
    samples, expected = ({step: as_compared(found) for step, found in n.samples().items()} for n in (ours, theirs))
    assert samples == expected
    facts, expected = ours.facts(), theirs.facts()
    assert sorted(facts) == sorted(expected)
    for key, versions in facts.items():
        for one, other in ((versions, expected[key]), (expected[key], versions)):  # a step may be evaluated twice
            assert all(pytest.approx(details, abs=20 * tolerance) in other for details in one), (key, one, other)
    for notes in ours.by_process:
        counts = Counter(note[0] for note in notes)
        if counts.keys() != {"imported"}:  # a first start below the full size ends before it trains
            assert (counts["begin"], counts["end"]) == (1, counts["after"])
    assert sorted((rank, is_first) for _, rank, _, is_first in ours.named("after"))[:2] in (
        [(0, True)],
        [(0, True), (1, False)],
    )
    assert_same_weights(folder, stock, tolerance)
