"""Replaces mpirun and deepspeed, which start their processes over SSH, with torchrun."""

from collections.abc import Mapping, Sequence

from elasticjob.api import command
from elasticjob.cli.convert.fields import Fields
from elasticjob.cli.convert.trainjob import patches
from elasticjob.cli.convert.trainjob.sizes import Size

NAMES = ("mpirun", "mpiexec", "deepspeed")
LOCAL_RANK = "--local_rank=${local_rank}"  # torchrun fills it in
_HOSTFILE = "/etc/mpi/hostfile"

# The options that can be translated, or that leave the training as it is, each with its number of values.
_MPIRUN = (
    dict.fromkeys(("allow-run-as-root", "tag-output", "timestamp-output", "display-map", "report-bindings"), 0)
    | dict.fromkeys(("hostfile", "machinefile", "np", "n", "N", "npernode", "x", "bind-to", "map-by"), 1)
    | {"mca": 2}
)
_DEEPSPEED = dict.fromkeys(("no-local-rank", "module", "no-python", "no-ssh-check"), 0) | dict.fromkeys(
    ("hostfile", "H", "num-nodes", "num-gpus", "master-port", "master-addr", "ssh-port"), 1
)

_Options = list[tuple[str, str]]


def replace(trainer: Fields, words: Sequence[str], size: Size, has_hostfile: bool) -> Size:
    """Gives the trainer a command that runs the same program under torchrun, and returns the size that it ran at."""
    launcher = command.program_name(words[0])
    options, program = _split(trainer, words, _DEEPSPEED if launcher == "deepspeed" else _MPIRUN)
    hostfiles = [value for name, value in options if name in ("hostfile", "machinefile", "H")]
    if hostfiles not in ([], [_HOSTFILE]) or (not has_hostfile and (hostfiles or launcher != "deepspeed")):
        raise trainer.error("command", f"runs {launcher} without the hostfile of a DeepSpeed runtime; use torchrun")
    if launcher == "deepspeed":
        size, arguments = _deepspeed(trainer, dict(options), program, size, bool(hostfiles))
    else:
        size, arguments = _mpirun(trainer, options, program, size)
    trainer.values["command"] = ["torchrun", *arguments]
    trainer.values.pop("args", None)
    trainer.warn(
        "command",
        f"now runs torchrun in place of {' '.join(words[: -len(program)])}. The script gets RANK, LOCAL_RANK and "
        "WORLD_SIZE, but no MPI and no OMPI_* variables",
    )
    return size


def _split(trainer: Fields, words: Sequence[str], known: Mapping[str, int]) -> tuple[_Options, list[str]]:
    options, index = [], 1
    while index < len(words) and words[index].startswith("-"):
        typed, has_value, value = words[index].lstrip("-").partition("=")
        if (name := typed.replace("_", "-")) not in known:
            raise trainer.error(
                "command", f"has {words[index]:.60}, which torchrun lacks; start the script with torchrun"
            )
        end = index + 1 + (0 if has_value else known[name])
        options.append((name, value or " ".join(words[index + 1 : end])))
        index = end
    if index >= len(words) or ":" in words[index:]:
        raise trainer.error("command", f"must give {words[0]} exactly one program to run")
    return options, list(words[index:])


def _mpirun(trainer: Fields, options: _Options, program: list[str], size: Size) -> tuple[Size, list[str]]:
    for name, value in options:
        if name in ("N", "npernode"):
            size = size._replace(procs=_count(trainer, name, value))
        elif name == "map-by" and value != "slot":
            raise trainer.error("command", f"has --map-by {value:.60}, which torchrun lacks; use torchrun")
        elif name == "x" and "=" in value:
            patches.set_variable(trainer, *value.split("=", 1))
    for name, value in options:
        if name in ("np", "n") and _count(trainer, name, value) != size.nodes * size.procs:
            raise trainer.error("command", f"has -{name} {value}, but the job has {size.nodes} nodes of {size.procs}")
    # With the image's plain Python, the processes get warm starts and resumeArgs.
    is_plain = program[0] in ("python", "python3") and program[1:] and not program[1].startswith("-")
    return size, program[1:] if is_plain else ["--no-python", *program]


def _deepspeed(
    trainer: Fields, options: dict[str, str], program: list[str], size: Size, has_hostfile: bool
) -> tuple[Size, list[str]]:
    if not has_hostfile and size.nodes > 1:
        raise trainer.error(
            "command", f"runs deepspeed without a hostfile, so not across its {size.nodes} nodes; use torchrun"
        )
    if "num-nodes" in options and _count(trainer, "num_nodes", options["num-nodes"]) != size.nodes:
        raise trainer.error("command", f"has --num_nodes {options['num-nodes']}, but the job has {size.nodes} nodes")
    procs = size.procs if has_hostfile else max(size.gpus, 1)
    procs = _count(trainer, "num_gpus", options["num-gpus"]) if "num-gpus" in options else procs
    flags = [f"--{name}" for name in ("module", "no-python") if name in options]
    # Many scripts train alone if this argument is missing.
    rank = [] if "no-local-rank" in options else [LOCAL_RANK]
    return size._replace(procs=procs), [*flags, program[0], *rank, *program[1:]]


def _count(trainer: Fields, name: str, value: str) -> int:
    if not command.is_count(value) or not int(value):
        raise trainer.error("command", f"must give its launcher's {name} as a count, not {value!r:.60}")
    return int(value)
