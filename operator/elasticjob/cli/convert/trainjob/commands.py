"""Rewrites a TrainJob's command so that it starts the same processes as before, or else refuses it."""

import ast
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

from elasticjob.api import command
from elasticjob.api.model import Json
from elasticjob.cli.convert import launch
from elasticjob.cli.convert.fields import Fields
from elasticjob.cli.convert.trainjob import launchers, patches
from elasticjob.cli.convert.trainjob.sizes import Size

_PROCS = "PET_NPROC_PER_NODE"
# Kubeflow's SDK ships a Python function in this here-document.
_SDK_START, _SDK_END = "read -r -d '' SCRIPT << EOM\n", "\nEOM\n"
_MASK = "ELASTICJOB_MASKED_"


def rewrite(trainer: Fields, entrypoint: Sequence[str], size: Size, is_mpi: bool) -> tuple[Json, launch.Launch]:
    """Changes the trainer in place. Returns the fields that the job's spec needs, and what the command showed."""
    if any(variable.peek("name", str) == _PROCS for variable in trainer.each("env")):
        trainer.values["env"] = [variable for variable in trainer.values["env"] if variable.get("name") != _PROCS]
        trainer.warn("env", f"loses {_PROCS}, which did not decide the number of processes in a TrainJob")
    words = [*(trainer.words("command") or entrypoint), *trainer.words("args")]
    if is_replaced := bool(words) and command.program_name(words[0]) in launchers.NAMES:
        size = launchers.replace(trainer, words, size, has_hostfile=is_mpi)
    with _masked(trainer):
        started = launch.rewrite(trainer, entrypoint, entrypoint_is_launcher=False)
        spoken = launch.spoken_words([*trainer.words("command"), *trainer.words("args")])
    _check_other_launchers(trainer, spoken)
    if is_mpi and not is_replaced:
        if started.one_process or not any(map(command.is_launcher, spoken)):
            raise trainer.error("command", "must begin with mpirun, deepspeed or torchrun under a DeepSpeed runtime")
        trainer.warn("command", f"ran only in the launcher's pod, and now runs on all {size.nodes} nodes, without MPI")
    if started.one_process:
        _check_plain_python(trainer, size)
        return {"procsPerNode": 1}, started

    _check_nodes(trainer, started, size.nodes)
    spec = {"launcher": "Torchrun"} if started.hidden else {}
    if _shows_all_flags(spoken) and _PROCS in started.flags.get(command.PROCS, _PROCS):
        return spec | {"procsPerNode": size.procs}, started
    # As in Kubeflow, a flag wins over the variable. procsPerNode would win over the flag.
    patches.set_variable(trainer, _PROCS, str(size.procs))
    if (own := started.flags.get(command.PROCS)) in ("auto", "cpu") and not (size.gpus and own == "auto"):
        trainer.warn(
            "command", f"has --{command.PROCS}={own}, which now counts no more CPUs than the container's limit"
        )
    return spec, started


@contextmanager
def _masked(trainer: Fields) -> Iterator[None]:
    """Hides the parts of the command that must not be read as a shell would read them."""
    hidden: dict[str, str] = {}

    def mask(word: str) -> str:
        code = word if word == launchers.LOCAL_RANK else word.partition(_SDK_START)[2].rpartition(_SDK_END)[0]
        if not code:
            return word
        hidden[name := f"{_MASK}{len(hidden)}_"] = code
        return word.replace(code, name, 1)

    if problem := command.exceeded_limit_in([*trainer.words("command"), *trainer.words("args")]):
        raise trainer.error("command", f"can't be run. {problem}")
    for field in {"command", "args"} & set(trainer.values):
        trainer.values[field] = [mask(word) for word in trainer.words(field)]
    yield
    for field in {"command", "args"} & set(trainer.values):
        words = trainer.words(field)
        trainer.values[field] = [re.sub(rf"{_MASK}\d+_", lambda m: hidden.get(m[0], m[0]), word) for word in words]


def _check_other_launchers(trainer: Fields, spoken: Sequence[str]) -> None:
    names = [command.program_name(word) for word in spoken]
    if ("tune", "run") in pairwise(names):
        raise trainer.error("command", "runs torchtune's own launcher, which a job can't; run the recipe with torchrun")
    other = next((name for name in names if name in ("mpirun", "mpiexec")), None) or command.other_launcher_in(spoken)
    if other == command.ACCELERATE:
        trainer.warn("command", f"runs {other}, which now joins all of the job's nodes, whatever --num_machines says")
    if other in launchers.NAMES:
        raise trainer.error("command", f"runs {other}, but not as its first word; start the script with torchrun")


def _check_plain_python(trainer: Fields, size: Size) -> None:
    """Raises if RANK and WORLD_SIZE, which Kubeflow did not set, could make the script train in another way."""
    words = [*trainer.words("command"), *trainer.words("args")]
    is_inline = command.is_python(words[0]) and len(words) > 2 and words[1] == "-c"
    if (size.nodes > 1 or size.gpus > 1) and not (is_inline and _needs_only_python(words[2])):
        was = f"{size.nodes} copies that nothing joined" if size.nodes > 1 else f"one process for {size.gpus} GPUs"
        raise trainer.error(
            "command",
            f"has no torchrun, so Kubeflow ran it as {was}, and here it could train in another way. "
            "If it is meant to train as one group, start it with torchrun",
        )
    trainer.warn("command", "has no torchrun. It now runs under that, once in each pod, so its image needs PyTorch")


def _needs_only_python(code: str) -> bool:
    """Whether the code imports nothing but the standard library, and so no framework that would read RANK."""
    try:
        nodes = list(ast.walk(ast.parse(code)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    runs_other_code = re.search(r"\b(subprocess|runpy|importlib|__import__|exec\w*|system|popen|spawn\w*)\b", code)
    return not runs_other_code and all(name.partition(".")[0] in sys.stdlib_module_names for name in modules)


def _check_nodes(trainer: Fields, started: launch.Launch, nodes: int) -> None:
    """Raises if torchrun's own flags made groups of another size than the job's."""
    if started.flags.get("standalone", "0") != "0" and nodes > 1:
        raise trainer.error("command", f"has --standalone, so its {nodes} nodes trained apart; remove it to join them")
    bounds = started.flags.get("nnodes", "").split(":")
    if all(map(command.is_count, bounds)) and not int(bounds[0]) <= nodes <= int(bounds[-1]):
        raise trainer.error("command", f"has --nnodes={':'.join(bounds)}, but the job has {nodes} nodes")


def _shows_all_flags(spoken: Sequence[str]) -> bool:
    """Whether the command has a torchrun, and no variable that could hold more of its flags."""
    flagged = {index for flag in command.launcher_flags(spoken) for index in flag.words}
    start = next((index for index, word in enumerate(spoken) if command.is_launcher(word)), len(spoken))
    script = next((spoken[index] for index in range(start + 1, len(spoken)) if index not in flagged), "$")
    return not script.lstrip('"').startswith(("$", "`"))
