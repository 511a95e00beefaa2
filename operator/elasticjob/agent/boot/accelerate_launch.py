"""Makes `accelerate launch` start the agent, whatever its flags and its config file say about machines.

Left to itself, it would often start the script directly, and each pod would train alone.
"""

import os
import sys
from typing import Any

from elasticjob.agent.refusal import refuse


def adapt(launch: Any) -> None:
    """Replaces the launchers in the module `accelerate.commands.launch`."""

    def start_agent(args: Any, variables: dict[str, str], procs: int) -> None:
        from torch.distributed import run

        os.environ.update(variables)
        flags = [f"--nproc-per-node={procs}"] if procs > 1 else []  # else the job's default, which is its GPUs
        flags += ["--module"] * bool(args.module) + ["--no-python"] * bool(args.no_python)
        run.main([*flags, args.training_script, *args.training_script_args])

    def on_cpus_or_one_gpu(args: Any) -> None:
        procs = _for_one_machine(args)
        start_agent(args, launch.prepare_simple_launcher_cmd_env(args)[1], procs)

    def on_several_gpus(args: Any) -> None:
        procs = _for_one_machine(args)
        start_agent(args, launch.prepare_multi_gpu_env(args), procs)

    def with_deepspeed(args: Any) -> None:
        refuse("UnsupportedLauncher", "accelerate would start DeepSpeed's launcher. Use `torchrun train.py ARGS`.")

    launch.simple_launcher, launch.multi_gpu_launcher = on_cpus_or_one_gpu, on_several_gpus
    launch.deepspeed_launcher = with_deepspeed


def run_as_import() -> None:
    """Re-executes `python -m accelerate.commands.launch` as an import, because `__main__` can't be patched."""
    program = "from accelerate.commands.launch import main; main()"
    os.execv(sys.executable, [sys.executable, "-c", program, *sys.argv[1:]])


def _for_one_machine(args: Any) -> int:
    """Rewrites the arguments for a single machine, and returns the number of processes per machine."""
    procs = int(args.num_processes // args.num_machines)
    args.num_machines, args.machine_rank, args.mpirun_hostfile = 1, 0, None
    return procs
