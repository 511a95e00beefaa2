"""Mixed precision with a fused optimizer through ten rounds, against stock torchrun. It prints what they cost."""

import os
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch

from elasticjob.training.model_state import generators
from tests.gpu.nodes import LOOPBACK, Nodes

SCRIPT = Path(__file__).with_name("mixed_precision.py")
ROUNDS = 10


class Precision(Nodes):
    def test_bfloat16(self):
        self.compare_with_stock("bfloat16")

    def test_float16_with_a_grad_scaler(self):
        self.compare_with_stock("float16")

    def test_torch_compile(self):
        self.compare_with_stock("compiled")

    def test_the_generator_is_restored_at_any_seed(self):
        for seed in (0, 1):
            torch.cuda.init()
            torch.manual_seed(seed)
            with generators.kept():
                first = torch.rand(4, device="cuda")
            self.assertEqual(torch.rand(4, device="cuda").tolist(), first.tolist())

    def compare_with_stock(self, kind):
        for pod in "ab":
            self.launch(pod, SCRIPT, self.folder, kind)
        for number in range(1, ROUNDS):
            self.train("ab")
            self.stop("ab", "abort" if number % 2 else "drain")
        self.train("ab")
        self.until_all_exit("ab")
        flags = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command = [sys.executable, "-m", "torch.distributed.run", *flags, SCRIPT, self.folder, kind, "--stock"]
        subprocess.run(command, env=os.environ | LOOPBACK, check=True)

        ours, stock = (torch.load(self.folder / name) for name in ("ours.pt", "stock.pt"))
        steps = map(str.split, (self.folder / "steps/a").read_text().splitlines())
        stalls = [float(after[0]) - float(before[0]) for before, after in pairwise(steps) if before[1] != after[1]]
        print(
            f"\n{kind}: a step takes {1000 * ours['seconds']:.2f} ms, and {1000 * stock['seconds']:.2f} ms under stock "
            f"torchrun. The gap at a change is {median(stalls):.2f} s, with a pause of 0.1 s.",
            flush=True,
        )
        torch.testing.assert_close((ours["weights"], ours["scale"]), (stock["weights"], stock["scale"]))
        self.assertEqual(len(ours["memory"]), ROUNDS)
        weights, trained, *_, last = ours["memory"]
        self.assertLess(last - trained, weights / 10, ours["memory"])  # a loss may await the garbage collector
