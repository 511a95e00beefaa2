"""Reads torchrun's own flags out of the trainer's command, as far as a manifest shows them."""

import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from elasticjob.api.spec import Spec

_SHELLS = {"sh", "bash", "dash", "zsh"}
_MODULES = {"torch.distributed.run", "torch.distributed.launch"}
_SWITCHES = ("standalone", "module", "no-python", "run-path", "use-env", "virtual-local-rank")
_OWNED_BY_THE_JOB = (
    "nnodes",
    "standalone",
    "rdzv-backend",
    "rdzv-endpoint",
    "rdzv-id",
    "rdzv-conf",
    "local-addr",
)
_PROCS = "nproc-per-node"
_GPU_RESOURCES = ("nvidia.com/gpu", "amd.com/gpu")


def conflict(spec: Spec) -> str | None:
    """torchrun lets its command line win over the job's settings, which would split the job in parts."""
    flags = _flags(spec)
    # A flag that passes on the job's own variable, as in --nnodes=$PET_NNODES, does no harm.
    clashing = [
        f"--{name}"
        for name in _OWNED_BY_THE_JOB
        if name in flags and flags[name].strip("$(){}") != f"PET_{name.upper().replace('-', '_')}"
    ]
    if clashing:
        return f"Remove {', '.join(clashing)} from the command: the job sets up the rendezvous itself."
    own = flags.get(_PROCS)
    if spec.procs_per_node and own and own.strip("$(){}") not in (str(spec.procs_per_node), "PET_NPROC_PER_NODE"):
        return f"The command has --{_PROCS}={own}, but procsPerNode is {spec.procs_per_node}. Remove one of them."
    return None


def default_procs_per_node(spec: Spec) -> int:
    """What applies unless the command has a flag of its own."""
    limits = (spec.trainer.get("resources") or {}).get("limits") or {}
    gpus = [int(limits[name]) for name in _GPU_RESOURCES if str(limits.get(name)).isdecimal()]
    return spec.procs_per_node or sum(gpus) or 1


def procs_per_node(spec: Spec) -> int | None:
    """None if only the running pod can tell, as with --nproc-per-node=auto."""
    own = _flags(spec).get(_PROCS)
    if own is None:
        return default_procs_per_node(spec)
    return int(own) if own.isdecimal() else spec.procs_per_node


def _flags(spec: Spec) -> dict[str, str]:
    command, args = spec.trainer.get("command"), spec.trainer.get("args") or []
    # Without a command, the image's entry point has to be torchrun, or to run the arguments.
    words = [*command, *args] if command else ["torchrun", *args]
    return dict(_find_flags(words))


def _find_flags(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    in_shell = False
    for index, word in enumerate(words):
        name = PurePosixPath(word).name
        if name == "torchrun" or word in _MODULES:
            yield from _leading_flags(words[index + 1 :])
        elif name in _SHELLS:
            in_shell = True
        elif in_shell and re.fullmatch(r"-[a-z]*c[a-z]*", words[index - 1]):
            yield from _find_flags(_split(word))


def _leading_flags(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The flags ahead of the script's name, under their full names. argparse takes any clear prefix."""
    rest = iter(words)
    for word in rest:
        if not word.startswith("-"):
            return
        typed, has_value, value = word.lstrip("-").partition("=")
        typed = "module" if word == "-m" else typed.replace("_", "-")
        known = (*_OWNED_BY_THE_JOB, *_SWITCHES, _PROCS)
        name = next((full for full in known if len(typed) > 1 and full.startswith(typed)), typed)
        yield name, value if has_value or name in _SWITCHES else next(rest, "")


def _split(script: str) -> list[str]:
    script = script.replace("\\\n", " ")
    script = re.sub(r"(?m)(^|\s)#.*$", "", script)
    script = re.sub(r"[;|&]", " ; ", script)
    try:
        return shlex.split(script)
    except ValueError:  # an unpaired quote, as in a here-document
        return script.split()
