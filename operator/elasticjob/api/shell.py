"""Splits a shell script into words, and removes words from it without changing the rest.

The operator reads users' scripts on its only thread, so all of this takes linear time.
"""

import re
from collections.abc import Collection, Iterator

_QUOTED = r"""'[^']*'|"(?:\\[\s\S]|[^"\\])*"|`[^`]*`|\$\([^)]*\)*"""
_WORD = rf"""(?:{_QUOTED}|\\.|[^\s;&|"'`\\])+"""
_BLANKS = r"(?:[ \t]|\\\n)*"
# This matches at every position. A search that failed after a run of blanks would begin again at each of them.
_TOKEN = re.compile(rf"{_BLANKS}(?:(?P<separator>#[^\n]*|[;&|\n])|(?P<word>{_WORD})|.?)")
_QUOTING = re.compile(r"""'(?P<single>[^']*)'|"(?P<double>(?:\\.|[^"\\])*)"|\\(?P<escaped>.)""", re.DOTALL)
_ESCAPE_IN_DOUBLE_QUOTES = re.compile(r"""\\(["\\$`])""")


def words(script: str) -> list[str]:
    """Returns the script's words as they are written, with ";" for each separator and comment."""
    return [match["word"] or ";" for match in _tokens(script)]


def unquoted(word: str) -> str:
    """Removes a word's quotes and escapes. shlex would take quadratic time over a long word."""

    def content(match: re.Match[str]) -> str:
        return match["single"] or match["escaped"] or _ESCAPE_IN_DOUBLE_QUOTES.sub(r"\1", match["double"] or "")

    return _QUOTING.sub(content, word)


def without(script: str, positions: Collection[int]) -> str:
    """Returns the script without the words at these positions, which are indices into `words(script)`."""
    kept, start = [], 0
    for index, match in enumerate(_tokens(script)):
        if index in positions:
            kept.append(script[start : match.start()])
            start = match.end()
    return "".join([*kept, script[start:]])


def _tokens(script: str) -> Iterator[re.Match[str]]:
    return (match for match in _TOKEN.finditer(script) if match.lastgroup)
