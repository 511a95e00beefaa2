"""Enough of a shell's grammar to find the words of a script, and to cut some out and leave the rest as it is."""

import re
import shlex
from collections.abc import Collection

_QUOTED = r"""'[^']*'|"(?:\\[\s\S]|[^"\\])*"|`[^`]*`|\$\(+[^)]*\)+"""
_BLANKS = r"(?:[ \t]|\\\n)*"
_TOKEN = re.compile(rf"""{_BLANKS}(?:#[^\n]*|(?P<word>(?:{_QUOTED}|\\.|[^\s;&|"'`\\])+)|[;&|\n])""")


def words(script: str) -> list[str]:
    """The script's words as they are written, with ";" for each separator and comment."""
    return [match["word"] or ";" for match in _TOKEN.finditer(script)]


def unquoted(word: str) -> str:
    try:
        return " ".join(shlex.split(word))
    except ValueError:  # an unpaired quote inside a substitution
        return word


def without(script: str, positions: Collection[int]) -> str:
    """The script without the words at these positions of `words`."""
    for index, match in reversed(list(enumerate(_TOKEN.finditer(script)))):
        if index in positions:
            script = script[: match.start()] + script[match.end() :]
    return script
