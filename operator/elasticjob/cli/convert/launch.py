"""Rewrites a trainer's command and variables, which were written for another operator's rendezvous."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from elasticjob.api import command
from elasticjob.cli.convert.documents import EXPAND_IT, VARIABLE
from elasticjob.cli.convert.fields import Fields

_OWNED_FLAGS = (*command.OWNED_BY_THE_JOB, "node-rank", "master-addr", "master-port", "max-restarts")
_PER_PROCESS = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_OWNED_VARIABLES = {*_PER_PROCESS, *(f"PET_{flag.upper().replace('-', '_')}" for flag in _OWNED_FLAGS)}
# A word of a shell script as it is written, with the blanks before it; or else a separator.
_WORD = re.compile(r"""(?:[ \t]|\\\n)*((?:"(?:\\.|[^"\\])*"|'[^']*'|\$\(+[^)]*\)+|\\.|[^\s;&|"'\\])+|[;&|\n])""")


@dataclass
class Launch:
    flags: dict[str, str] = field(default_factory=dict)  # torchrun's, as they were
    one_process: bool = False  # it ran without torchrun, so once in each pod
    hidden: bool = False  # in an entry point that nobody has named


def rewrite(trainer: Fields, entrypoint: Sequence[str], entrypoint_is_launcher: bool) -> Launch:
    launch = Launch()
    _clean_variables(trainer, launch)
    head, args = _texts(trainer, "command") or list(entrypoint), _texts(trainer, "args")
    if not head and args and _is_program(args[0]):
        head, args = args, []
    elif not head and args and (entrypoint_is_launcher or _begins_with_torchruns_flags(args)):
        head = ["torchrun"]
        trainer.warn("command", "is now torchrun, which the image's entry point is taken to be; see --entrypoint")
    elif not head:
        trainer.warn(
            "command",
            "is missing, so the job gets `launcher: Torchrun`. That works only if the entry point runs torchrun "
            "and the image has python-etcd. It is better to name the entry point with --entrypoint",
        )
        launch.hidden = True
        if args:
            trainer.values["args"] = args
        return launch

    words = [word.replace("torchelastic.distributed.launch", "torch.distributed.run") for word in (*head, *args)]
    if words != [*head, *args]:
        trainer.warn("command", "now runs torch.distributed.run, which has replaced torchelastic's launcher")
    scripts = list(command.script_positions(words))
    spoken = [*words, *(match[1] for index in scripts for match in _WORD.finditer(words[index]))]
    for index in scripts:
        matches = list(_WORD.finditer(words[index]))
        for unwanted in sorted(_owned([match[1] for match in matches], trainer, launch), reverse=True):
            words[index] = words[index][: matches[unwanted].start()] + words[index][matches[unwanted].end() :]
    owned = _owned(words, trainer, launch)
    head, args = (
        [words[i] for i in part if i not in owned] for part in (range(len(head)), range(len(head), len(words)))
    )

    if any(map(command.is_launcher, spoken)):
        for name in _PER_PROCESS:
            if re.search(rf"\$[({{]?{name}\b", " ".join(head + args)):
                trainer.warn("command", f"uses {name}, which only the processes that torchrun starts have")
    elif any(map(command.is_python, spoken)) and not {"accelerate", "deepspeed"} & set(spoken):
        launch.one_process = True
        if scripts or not command.is_python(head[0]):
            head = ["torchrun", "--no-python", *head]
            trainer.warn(
                "command", "now runs under torchrun, which sets RANK and the rest, and reruns it in each round"
            )
        elif re.search(rf"\$\(({'|'.join(_PER_PROCESS)})\)", " ".join(head + args)):
            trainer.warn(
                "command", "uses $(RANK) or the like, which is not expanded; have the script read the variable"
            )
    else:
        trainer.warn(
            "command", "shows no torchrun. It must run the training script with torchrun, or the job will fail"
        )
    if not scripts and (variable := VARIABLE.search(" ".join(head + args))):
        trainer.warn("command", f"has the unexpanded variable {variable[0]}, and no shell to expand it; {EXPAND_IT}")
    trainer.values["command"] = head
    trainer.values["args"] = args
    if not args:
        del trainer.values["args"]
    return launch


def _owned(words: Sequence[str], trainer: Fields, launch: Launch) -> set[int]:
    """Where the flags stand that are now the job's business."""
    positions: set[int] = set()
    for flag in command.launcher_flags(words):
        launch.flags[flag.name] = flag.value.strip("'\"")
        if flag.name in _OWNED_FLAGS:
            positions.update(flag.words)
            trainer.warn("command", f"loses {' '.join(words[index] for index in flag.words)}: the job sets that")
    return positions


def _clean_variables(trainer: Fields, launch: Launch) -> None:
    for variable in trainer.each("env"):
        name = variable.peek("name", str)
        if "value" in variable.values:
            variable.values["value"] = _text(variable.values["value"])
        if name == "PET_NPROC_PER_NODE":
            launch.flags[command.PROCS] = variable.values.get("value", "")
        elif name in _OWNED_VARIABLES:
            trainer.values["env"].remove(variable.values)
            trainer.warn("env", f"loses {name}: the job sets that")


def _is_program(word: str) -> bool:
    return command.is_python(word) or command.is_launcher(word) or PurePosixPath(word).name in command.SHELLS


def _begins_with_torchruns_flags(args: Sequence[str]) -> bool:
    flags = list(command.launcher_flags(["torchrun", *args]))
    has_script = flags and flags[-1].words.stop <= len(args)
    return bool(has_script) and any(flag.name in (*_OWNED_FLAGS, command.PROCS) for flag in flags)


def _texts(trainer: Fields, name: str) -> list[str]:
    return [_text(word) for word in trainer.peek(name, list) or []]


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
