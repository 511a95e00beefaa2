"""Lists the places in which `open` must be replaced, to see each file that a script opens."""

import builtins
import io
import pathlib
import sys
from typing import Any

OWNERS_OF_OPEN: list[Any] = [builtins, io]
if sys.version_info < (3, 11):
    OWNERS_OF_OPEN.append(pathlib._normal_accessor)  # before Python 3.11, pathlib keeps its own reference
