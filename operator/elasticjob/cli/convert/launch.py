"""Rewrites a trainer's command and variables, which were written for another operator's rendezvous."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from elasticjob.api import command, shell
from elasticjob.cli.convert.documents import EXPAND_IT, VARIABLE
from elasticjob.cli.convert.fields import Fields

_OWNED_FLAGS = (*command.OWNED_BY_THE_JOB, "node-rank", "master-addr", "master-port", "max-restarts")
_PER_PROCESS = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_OWNED_VARIABLES = {*_PER_PROCESS, *(f"PET_{flag.upper().replace('-', '_')}" for flag in _OWNED_FLAGS)}


@dataclass
class Launch:
    """What the old command showed about how it started its processes."""

    flags: dict[str, str] = field(default_factory=dict)  # torchrun's, as they were
    one_process: bool = False  # it ran without torchrun, as one process per pod
    hidden: bool = False  # the command is in the image's entry point, which is unknown


def rewrite(trainer: Fields, entrypoint: Sequence[str], entrypoint_is_launcher: bool) -> Launch:
    """Changes the trainer in place so that it runs under the job's own rendezvous."""
    launch = Launch()
    _clean_variables(trainer, launch)
    head, args = _command_and_args(trainer, entrypoint, entrypoint_is_launcher)
    if problem := command.exceeded_limit_in([*head, *args]):
        raise trainer.error("command", f"can't be run. {problem}")
    if head:
        head, args = _without_the_old_rendezvous(head, args, trainer, launch)
        trainer.values["command"] = [*_needed_prefix([*head, *args], trainer, launch), *head]
        _warn_of_variables(trainer, [*head, *args], launch)
    else:
        launch.hidden = True
        trainer.warn(
            "command",
            "is missing, so the job gets `launcher: Torchrun`. That works only if the entry point runs torchrun "
            "and the image has python-etcd. It is better to name the entry point with --entrypoint",
        )
    trainer.values["args"] = args
    if not args:
        del trainer.values["args"]
    return launch


def spoken_words(words: Sequence[str]) -> list[str]:
    """Returns the command's words, and then those of the scripts that it gives to a shell."""
    scripts = [words[index] for index in command.script_positions(words)]
    return [*words, *(word for script in scripts for word in (";", *shell.words(script)))]


def _command_and_args(
    trainer: Fields, entrypoint: Sequence[str], entrypoint_is_launcher: bool
) -> tuple[list[str], list[str]]:
    """Returns the trainer's command and arguments. The command is empty if nothing shows the image's entry point."""
    head, args = trainer.words("command") or list(entrypoint), trainer.words("args")
    if head or not args:
        return head, args
    if _is_program(args[0]):
        return args, []
    if entrypoint_is_launcher or _begins_with_torchruns_flags(args):
        trainer.warn("command", "is now torchrun, which the image's entry point is taken to be; see --entrypoint")
        return ["torchrun"], args
    return [], args


def _without_the_old_rendezvous(
    head: Sequence[str], args: Sequence[str], trainer: Fields, launch: Launch
) -> tuple[list[str], list[str]]:
    words = [word.replace("torchelastic.distributed.launch", "torch.distributed.run") for word in (*head, *args)]
    if words != [*head, *args]:
        trainer.warn("command", "now runs torch.distributed.run, which has replaced torchelastic's launcher")
    for index in list(command.script_positions(words)):
        words[index] = shell.without(words[index], _owned(shell.words(words[index]), trainer, launch))
    owned = _owned(words, trainer, launch)
    kept = {index: word for index, word in enumerate(words) if index not in owned}
    return [w for index, w in kept.items() if index < len(head)], [w for index, w in kept.items() if index >= len(head)]


def _needed_prefix(words: Sequence[str], trainer: Fields, launch: Launch) -> list[str]:
    """Returns the words to put before the command so that it runs under torchrun. Warns if it can't tell."""
    spoken = spoken_words(words)
    if other := command.other_launcher_in(spoken):
        if other != command.ACCELERATE:
            trainer.warn("command", f"runs {other}, so the job would fail. Run the same script with torchrun")
    elif any(map(command.is_launcher, spoken)):
        if len(spoken) > len(words) and (
            left := [word for word in spoken if re.match(r"--(nnodes|node.rank|rdzv.)", word)]
        ):
            trainer.warn("command", f"still has {' '.join(left)}. If that is for torchrun, remove it")
    elif _trains_with_plain_python(spoken):
        launch.one_process = True
        if not command.is_python(words[0]):  # for that, the operator does it
            trainer.warn(
                "command", "now runs under torchrun, which sets RANK and the rest, and reruns it in each round"
            )
            return ["torchrun", "--no-python"]
    else:
        trainer.warn(
            "command", "shows no torchrun. It must run the training script with torchrun, or the job will fail"
        )
    return []


def _trains_with_plain_python(words: Sequence[str]) -> bool:
    """Whether Python runs the script directly. False if it only runs pip, or a shell script might run torchrun."""
    runs_python = any(command.is_python(word) and words[n + 1 : n + 3] != ["-m", "pip"] for n, word in enumerate(words))
    sourced = {after for word, after in pairwise(words) if word in ("source", ".")}
    return runs_python and (command.is_python(words[0]) or not any(w.endswith(".sh") for w in set(words) - sourced))


def _warn_of_variables(trainer: Fields, words: Sequence[str], launch: Launch) -> None:
    """Warns of uses of variables that Kubeflow set on the pod, where `$(NAME)` and a shell could read them."""
    text, has_shell = " ".join(words), bool(list(command.script_positions(words)))
    values = " ".join(str(variable.get("value")) for variable in trainer.values.get("env", []))
    for name in sorted(_OWNED_VARIABLES):
        still_set = launch.one_process and name in _PER_PROCESS
        if f"$({name})" in text + values or (not still_set and has_shell and re.search(rf"[$({{]{name}\b", text)):
            trainer.warn("command", f"or env uses {name}, which the pod no longer has as it was; read it in Python")
    if host := re.search(r"(?<![\w-])[\w-]+-(master|worker)-\d+\b", f"{text} {values}"):
        trainer.warn("command", f"or env names {host[0]}, a host that is no more; use the env:// initialisation")
    if not has_shell and (variable := VARIABLE.search(text)):
        trainer.warn("command", f"has the unexpanded variable {variable[0]}, and no shell to expand it; {EXPAND_IT}")


def _owned(words: Sequence[str], trainer: Fields, launch: Launch) -> set[int]:
    """Returns the positions of the torchrun flags that the job now sets, and warns of each.

    It also records all of torchrun's flags in `launch`.
    """
    positions: set[int] = set()
    for flag in command.launcher_flags(words):
        launch.flags[flag.name] = flag.value.strip("'\"")
        if flag.name in _OWNED_FLAGS:
            positions.update(flag.words)
            trainer.warn("command", f"loses {' '.join(words[index] for index in flag.words)}: the job sets that")
    return positions


def _clean_variables(trainer: Fields, launch: Launch) -> None:
    kept = []
    for variable in trainer.each("env"):
        name, value = variable.peek("name", str), variable.peek("value", str)
        if name and name.startswith("PET_"):
            launch.flags[name[4:].lower().replace("_", "-")] = value or ""
        if name in _OWNED_VARIABLES:
            trainer.warn("env", f"loses {name}: the job sets that")
        else:
            kept.append(variable.values)
    if "env" in trainer.values:
        trainer.values["env"] = kept


def _is_program(word: str) -> bool:
    return command.is_python(word) or command.is_launcher(word) or command.program_name(word) in command.SHELLS


def _begins_with_torchruns_flags(args: Sequence[str]) -> bool:
    flags = list(command.launcher_flags(words := ["torchrun", *args]))
    has_script = bool(flags) and flags[-1].words.stop < len(words)
    return has_script and any(flag.name in (*_OWNED_FLAGS, command.PROCS) for flag in flags)
