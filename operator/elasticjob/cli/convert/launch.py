"""Rewrites a trainer's command and variables, which were written for another operator's rendezvous."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import PurePosixPath

from elasticjob.api import command
from elasticjob.cli.convert import shell
from elasticjob.cli.convert.documents import EXPAND_IT, VARIABLE
from elasticjob.cli.convert.fields import Fields

_OWNED_FLAGS = (*command.OWNED_BY_THE_JOB, "node-rank", "master-addr", "master-port", "max-restarts")
_PER_PROCESS = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_OWNED_VARIABLES = {*_PER_PROCESS, *(f"PET_{flag.upper().replace('-', '_')}" for flag in _OWNED_FLAGS)}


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
    for index in scripts:
        words[index] = shell.without(words[index], _owned(shell.words(words[index]), trainer, launch))
    owned, parts = _owned(words, trainer, launch), (range(len(head)), range(len(head), len(words)))
    head, args = ([words[index] for index in part if index not in owned] for part in parts)

    spoken = [*head, *args, *(word for index in scripts for word in (";", *shell.words(words[index])))]
    has_torchrun = any(map(command.is_launcher, spoken))
    if other := command.other_launcher_in(spoken):
        trainer.warn("command", f"runs {other}, so the job would fail. Run the same script with torchrun")
    elif not has_torchrun and _trains_with_plain_python(spoken):
        launch.one_process = True
        if not command.is_python(head[0]):
            head = ["torchrun", "--no-python", *head]
            trainer.warn(
                "command", "now runs under torchrun, which sets RANK and the rest, and reruns it in each round"
            )
    elif not has_torchrun:
        trainer.warn(
            "command", "shows no torchrun. It must run the training script with torchrun, or the job will fail"
        )
    elif left := [word for word in spoken if re.match(r"--(nnodes|node.rank|rdzv.)", word) and scripts]:
        trainer.warn("command", f"still has {' '.join(left)}. If that is for torchrun, remove it")
    _warn_of_variables(trainer, " ".join(head + args), launch, has_shell=bool(scripts))
    trainer.values |= {"command": head, "args": args}
    if not args:
        del trainer.values["args"]
    return launch


def _trains_with_plain_python(words: Sequence[str]) -> bool:
    """Not if Python only installs something, nor if a script file may run torchrun out of sight."""
    runs_python = any(command.is_python(word) and words[n + 1 : n + 3] != ["-m", "pip"] for n, word in enumerate(words))
    sourced = {after for word, after in pairwise(words) if word in ("source", ".")}
    return runs_python and (command.is_python(words[0]) or not any(w.endswith(".sh") for w in set(words) - sourced))


def _warn_of_variables(trainer: Fields, text: str, launch: Launch, has_shell: bool) -> None:
    """Kubeflow set these on the pod, where `$(NAME)` and a shell around torchrun could read them."""
    values = " ".join(str(variable.get("value")) for variable in trainer.values.get("env", []))
    for name in sorted(_OWNED_VARIABLES):
        still_set = launch.one_process and name in _PER_PROCESS
        if f"$({name})" in text + values or (not still_set and has_shell and re.search(rf"[$({{]{name}\b", text)):
            trainer.warn("command", f"or env uses {name}, which the pod no longer has as it was; read it in Python")
    if host := re.search(r"[\w-]+-(master|worker)-\d+\b", f"{text} {values}"):
        trainer.warn("command", f"or env names {host[0]}, a host that is no more; use the env:// initialisation")
    if not has_shell and (variable := VARIABLE.search(text)):
        trainer.warn("command", f"has the unexpanded variable {variable[0]}, and no shell to expand it; {EXPAND_IT}")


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
        if name and name.startswith("PET_"):
            launch.flags[name[4:].lower().replace("_", "-")] = variable.values.get("value", "")
        if name in _OWNED_VARIABLES:
            trainer.values["env"].remove(variable.values)
            trainer.warn("env", f"loses {name}: the job sets that")


def _is_program(word: str) -> bool:
    return command.is_python(word) or command.is_launcher(word) or PurePosixPath(word).name in command.SHELLS


def _begins_with_torchruns_flags(args: Sequence[str]) -> bool:
    flags = list(command.launcher_flags(["torchrun", *args]))
    has_script = bool(flags) and flags[-1].words.stop <= len(args)
    return has_script and any(flag.name in (*_OWNED_FLAGS, command.PROCS) for flag in flags)


def _texts(trainer: Fields, name: str) -> list[str]:
    return [_text(word) for word in trainer.peek(name, list) or []]


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
