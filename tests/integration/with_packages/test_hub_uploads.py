"""Trainer's upload of its output folder leaves out the job's hidden files. No request is made."""

import os
import subprocess
import sys

from tests.support.api import ROOT

SCRIPT = """
from huggingface_hub import hf_api, utils
from elasticjob.training.frameworks import hidden

hidden.keep_own_files_off_the_hub()
files = ["model.safetensors", ".elasticjob/run/step-000000004.held.d/rank-0.pt", "fold-1/.elasticjob/run/origin.json"]
print(*utils.filter_repo_objects(files, ignore_patterns=hf_api.DEFAULT_IGNORE_PATTERNS))
"""


def test_only_the_model_would_be_uploaded():
    env = os.environ | {"PYTHONPATH": f"{ROOT / 'operator'}:{os.environ['FRAMEWORKS']}"}
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], env=env, text=True).split() == ["model.safetensors"]
