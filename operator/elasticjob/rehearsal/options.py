"""The options of a rehearsal, and the job spec that they give."""

import os
from dataclasses import dataclass
from pathlib import Path

from elasticjob.api.spec import FailurePolicy, ResizePolicy, Spec
from elasticjob.protocol.environment import RECORDING_VARIABLE

FRESH_FOLDER = "{dir}"
_HEARTBEAT_TIMEOUT = 60  # all nodes import torch at once, on a machine that may have few cores


@dataclass(frozen=True)
class Options:
    """The arguments and flags of `rehearse`."""

    script: Path
    python: Path
    args: tuple[str, ...] = ()
    min_nodes: int = 1
    max_nodes: int = 3
    resize_policy: ResizePolicy | None = None
    resume_args: tuple[str, ...] = ()
    steps: int | None = None  # unset, the undisturbed run takes as many as the changes need, up to `most_steps`
    most_steps: int = 300
    timeout: float = 300
    chdir: str = "."
    logs: Path | None = None

    def spec(self, folder: Path, recording: Path) -> Spec:
        """Returns the spec of a job at its full size, with no retries. Its temporary files go into `folder`."""
        fresh, temporary = folder / "dir", folder / "tmp"
        for made in (fresh, temporary):
            made.mkdir()
        defaults = {
            "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // self.max_nodes)),
            "TORCH_COMPILE_DISABLE": "1",  # each node would compile at each size, and the recording with it
            "WANDB_MODE": "disabled",  # so that a rehearsal is not logged as an experiment
        }
        variables = {name: os.environ.get(name, value) for name, value in defaults.items()} | {
            "PATH": f"{self.python.parent}:{os.environ.get('PATH', os.defpath)}",
            "TMPDIR": str(temporary),
            RECORDING_VARIABLE: str(recording),
        }
        arguments = [word.replace(FRESH_FOLDER, str(fresh)) for word in self.args]
        trainer = {
            "name": "trainer",
            "command": [str(self.python), "-m", "torch.distributed.run", str(self.script.absolute()), *arguments],
            "env": [{"name": name, "value": value} for name, value in variables.items()],
            "workingDir": self.chdir.replace(FRESH_FOLDER, str(fresh)),
        }
        return Spec(
            node_check=False,  # all nodes share one machine
            min_nodes=self.max_nodes,
            max_nodes=self.max_nodes,
            resize_policy=self.resize_policy,
            resume_args=[word.replace(FRESH_FOLDER, str(fresh)) for word in self.resume_args] or None,
            heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT,
            failure_policy=FailurePolicy(backoff_limit=0, join_timeout_seconds=int(self.timeout) + _HEARTBEAT_TIMEOUT),
            template={"spec": {"containers": [trainer]}},
        )
