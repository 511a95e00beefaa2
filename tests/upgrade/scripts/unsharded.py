"""Trains the sharded script's model whole, in one process, with whichever library is on the path.

Its arguments are that script, a folder and a step. It resumes from the folder, and writes result.pt there at the step.
"""

import runpy
import sys
from pathlib import Path

import torch

import elasticjob

script, folder, last_step = runpy.run_path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
model, parts = script["build"]()
state = elasticjob.State(checkpoint_dir=folder, **parts)
stream = script["stream_of"](state)


@elasticjob.run
def train(state):
    for batch in stream:
        model(batch).backward()
        script["step"](parts)
        state.commit()
        if state.step == last_step:
            return


train(state)
torch.save(script["whole_state"](parts), folder / "result.pt")
