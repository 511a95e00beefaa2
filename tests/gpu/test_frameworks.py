"""Rehearses the examples for Trainer and Lightning, which compares them under real agents with stock torchrun.

It needs this package's own dependencies, and those frameworks.
"""

import subprocess
import sys
import unittest
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


class Frameworks(unittest.TestCase):
    def test_trainer(self):
        self.rehearse(EXAMPLES / "huggingface/train.py")

    def test_lightning(self):
        self.rehearse(EXAMPLES / "lightning/train.py")

    def rehearse(self, script):
        command = [sys.executable, "-c", "from elasticjob.cli.main import main; main()", "rehearse", "--nodes=1:2"]
        self.assertEqual(subprocess.run([*command, script, "--", "{dir}"]).returncode, 0)
