"""Parses the training container's command, to find which launcher it runs and with which flags."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from elasticjob.api import shell
from elasticjob.api.spec import Spec

MAX_LENGTH = 128 * 1024  # characters of a command with its arguments; Linux allows one argument no more
MAX_NESTED_SHELLS = 4
SHELLS = {"sh", "bash", "dash", "zsh"}
_MODULES = {"torch.distributed.run", "torch.distributed.launch"}
_SWITCHES = ("standalone", "module", "no-python", "run-path", "use-env", "virtual-local-rank")
OWNED_BY_THE_JOB = (
    "nnodes",
    "standalone",
    "rdzv-backend",
    "rdzv-endpoint",
    "rdzv-id",
    "rdzv-conf",
    "local-addr",
)
_PYTHON = re.compile(r"python[\d.]*")
_PYTHON_OPTION_WITH_VALUE = re.compile(r"-\w*?(?P<letter>[WXmc])(?P<value>.*)", re.DOTALL)  # as in -uWignore
_SCRIPT_OPTION = re.compile(r"-(?=.*c)[a-z]+")  # as in bash -lc
_COUNT = re.compile(r"[0-9]{1,9}")
ACCELERATE = "accelerate launch"
PROCS = "nproc-per-node"
_GPU_RESOURCES = ("nvidia.com/gpu", "amd.com/gpu")


class Flag(NamedTuple):
    """One of torchrun's flags in a command."""

    name: str  # in full, with dashes
    value: str
    words: range  # its positions in the command


def under_torchrun(spec: Spec) -> list[str]:
    """Returns the command with its arguments, rewriting a plain `python train.py` to run under torchrun."""
    words = [*spec.trainer["command"], *(spec.trainer.get("args") or [])]
    if not is_python(words[0]):
        return words
    if is_launcher(program := _what_python_runs(words[1:])) or other_launcher_in(["-m", program]):
        return words
    python, *rest = words
    rest = rest[1:] if rest[:1] == ["-u"] else rest  # torchrun adds it
    is_plain = rest and (rest[0] == "-m" or not rest[0].startswith("-"))
    return [python, "-m", "torch.distributed.run", *(rest if is_plain else ["--no-python", *words])]


def _what_python_runs(arguments: Sequence[str]) -> str:
    """Returns the script or module that follows Python's own options, or an empty string for `-c`."""
    rest = iter(arguments)
    for word in rest:
        if word == "--check-hash-based-pycs":
            next(rest, "")
        elif not word.startswith("-"):
            return word
        elif option := _PYTHON_OPTION_WITH_VALUE.fullmatch(word):
            value = option["value"] or next(rest, "")
            if option["letter"] in "mc":
                return value if option["letter"] == "m" else ""
    return ""


def ends_with_torchrun(spec: Spec) -> bool:
    """Whether the container ends when torchrun does. A shell's command may have more to do afterwards."""
    program = program_name(spec.trainer["command"][0])
    return program in ("torchrun", "accelerate") or is_python(program)


def exceeded_limit(spec: Spec) -> str | None:
    """Returns a message if the command exceeds a limit.

    Such a command is not fully parsed, so its job must not start.
    """
    return exceeded_limit_in(_words(spec))


def exceeded_limit_in(whole: Sequence[str]) -> str | None:
    if (length := _length(whole)) > MAX_LENGTH:
        return f"The command and its arguments have {length:,} characters, and the limit is {MAX_LENGTH:,}."
    *_, innermost = _levels(whole)
    if any(True for words in innermost for _ in script_positions(words)):
        return f"The command nests more than {MAX_NESTED_SHELLS} shells, which is the limit."
    return None


def other_launcher(spec: Spec) -> str | None:
    """Returns the name of an unsupported launcher that the command runs, or None."""
    found = filter(None, map(other_launcher_in, _commands(spec)))
    return next((name for name in found if not (spec.managed and name == ACCELERATE)), None)


def other_launcher_in(words: Sequence[str]) -> str | None:
    for before, word in pairwise([";", *map(program_name, words)]):
        if (before, word) in (("accelerate", "launch"), ("-m", "accelerate.commands.launch")):
            return ACCELERATE
        if word == "deepspeed" and before in (";", "exec"):  # elsewhere it may be a package to install
            return "deepspeed"
    return None


def conflict(spec: Spec) -> str | None:
    """Returns a message naming the flags to remove, if any would override the job's settings and so split the job."""
    flags = _flags(spec)
    # A flag that passes on the job's own variable, as in --nnodes=$PET_NNODES, does no harm.
    clashing = [
        f"--{name}"
        for name in OWNED_BY_THE_JOB
        if name in flags and flags[name].strip("$(){}") != f"PET_{name.upper().replace('-', '_')}"
    ]
    if clashing:
        return f"Remove {', '.join(clashing)} from the command: the job sets up the rendezvous itself."
    own = flags.get(PROCS)
    if spec.procs_per_node and own and own.strip("$(){}") not in (str(spec.procs_per_node), "PET_NPROC_PER_NODE"):
        return f"The command has --{PROCS}={own}, but procsPerNode is {spec.procs_per_node}. Remove one of them."
    return None


def default_procs_per_node(spec: Spec) -> int:
    """Returns the number of processes per node for a command without --nproc-per-node."""
    limits = (spec.trainer.get("resources") or {}).get("limits") or {}
    gpus = [int(limits[name]) for name in _GPU_RESOURCES if is_count(str(limits.get(name)))]
    return spec.procs_per_node or sum(gpus) or 1


def counts_devices(spec: Spec) -> bool:
    """Whether the agent is to start a process for each device that it sees, since only the pod can tell how many."""
    resources, own = spec.trainer.get("resources") or {}, _flags(spec).get(PROCS, "PET_NPROC_PER_NODE")
    limits, variables = resources.get("limits") or {}, {found.get("name") for found in spec.trainer.get("env") or []}
    may_have_devices = bool(resources.get("claims")) or any("/" in name for name in limits)
    is_left_open = "PET_NPROC_PER_NODE" in own and "PET_NPROC_PER_NODE" not in variables and not spec.procs_per_node
    return may_have_devices and is_left_open and limits.keys().isdisjoint(_GPU_RESOURCES)


def procs_per_node(spec: Spec) -> int | None:
    """Returns the processes per node, or None if only the running pod can tell, as with --nproc-per-node=auto."""
    own = _flags(spec).get(PROCS)
    if own is None:
        return default_procs_per_node(spec)
    return int(own) if is_count(own) else spec.procs_per_node


def is_count(text: str) -> bool:
    """Whether the text is a whole number of a sane size. `int` refuses one of thousands of digits."""
    return bool(_COUNT.fullmatch(text))


def program_name(word: str) -> str:
    return word.rpartition("/")[2]


def is_python(word: str) -> bool:
    return bool(_PYTHON.fullmatch(program_name(word)))


def is_launcher(word: str) -> bool:
    """Whether that word names torchrun, as a program or as a module."""
    return program_name(word) == "torchrun" or word in _MODULES


def _flags(spec: Spec) -> dict[str, str]:
    return {flag.name: flag.value for words in _commands(spec) for flag in launcher_flags(words)}


def _words(spec: Spec) -> list[str]:
    # Without a command, the image's entry point has to be torchrun, or to run the arguments.
    return [*(spec.trainer.get("command") or ["torchrun"]), *(spec.trainer.get("args") or [])]


def _length(words: Sequence[str]) -> int:
    return len(" ".join(words))


def _commands(spec: Spec) -> list[Sequence[str]]:
    """Returns the words of the command and of each shell script in it, within the length and nesting limits."""
    whole = _words(spec)
    return [] if _length(whole) > MAX_LENGTH else [words for level in _levels(whole) for words in level]


def _levels(whole: Sequence[str]) -> Iterator[list[Sequence[str]]]:
    """Yields the command, then the scripts that it gives to shells, then those that they give to shells, and so on."""
    level = [whole]
    yield level
    for _ in range(MAX_NESTED_SHELLS):
        scripts = [words[index] for words in level for index in script_positions(words)]
        level = [[shell.unquoted(word) for word in shell.words(script)] for script in scripts]
        yield level


def script_positions(words: Sequence[str]) -> Iterator[int]:
    """Yields the positions of the words that are shell scripts, such as SCRIPT in `bash -c SCRIPT`."""
    in_shell = expects_script = False
    for index, word in enumerate(words):
        if expects_script and not word.startswith("-"):
            expects_script = False
            yield index
        in_shell = in_shell or program_name(word) in SHELLS
        expects_script = expects_script or (in_shell and bool(_SCRIPT_OPTION.fullmatch(word)))


def launcher_flags(words: Sequence[str]) -> Iterator[Flag]:
    """Yields the flags between torchrun and the script's name. Like argparse, it accepts abbreviated names."""
    known = (*OWNED_BY_THE_JOB, *_SWITCHES, PROCS)
    start = 0
    for launcher in (index for index, word in enumerate(words) if is_launcher(word)):
        start = max(start, launcher + 1)  # no flag is read twice
        while start < len(words) and words[start].startswith("-"):
            typed, has_value, value = words[start].lstrip("-").partition("=")
            typed = "module" if words[start] == "-m" else typed.replace("_", "-")
            name = next((full for full in known if len(typed) > 1 and full.startswith(typed)), typed)
            end = min(start + (1 if has_value or name in _SWITCHES else 2), len(words))
            yield Flag(name, "".join([value, *words[start + 1 : end]]), range(start, end))
            start = end
