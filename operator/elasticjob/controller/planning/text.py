"""Formats text for the operator's messages. A job's log is untrusted, so it is truncated and made printable."""

import re

from elasticjob.protocol import causes as reported

_MAX_LINE = 300
_FIRST_LINE = "elasticjob: Starting the command.\n"  # from agent/bin/launch; it is never the cause
_EXCEPTION = re.compile(rf"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception|Interrupt|{'|'.join(reported.NAMED)})\b.*)")


def count(number: int, noun: str) -> str:
    """Returns the number with its noun, as in "1 node" and "2 nodes"."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def headline(log: str) -> str:
    """Returns the last exception in a log, or else its last line."""
    lines = lines_of(log)
    exceptions = [match[1] for line in lines if (match := _EXCEPTION.match(line))]
    return (exceptions or lines or [""])[-1]


def lines_of(log: str) -> list[str]:
    """Returns the lines of a log that are not empty."""
    lines = (line[:_MAX_LINE].rstrip() for line in log.removeprefix(_FIRST_LINE).splitlines())
    return ["".join(char if char.isprintable() else " " for char in line) for line in lines if line]
