"""Prints output. All text from a job or a file must pass through `plain` first."""

import json
import re
from collections.abc import Sequence
from typing import Any

import click

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# kubectl reads these as numbers or booleans, where PyYAML would see no need for quotes.
_AMBIGUOUS = re.compile(r"[yYnN]|[-+]?(0[xob][\da-f_]+|[\d._]+(e[-+]?\d+)?)", re.IGNORECASE)


def plain(text: str) -> str:
    """Makes text safe for a terminal: drops colours, and escapes other control characters except newlines and tabs."""
    text = _COLOUR.sub("", text)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


def warn(message: str, kind: str = "warning") -> None:
    click.echo(f"{kind}: {plain(message)}", err=True)


def print_objects(objects: Sequence[Any], style: str) -> None:
    """Prints Kubernetes objects as JSON or YAML, in a form that `kubectl apply` reads back."""
    if style == "json":
        whole = objects[0] if len(objects) == 1 else {"apiVersion": "v1", "kind": "List", "items": objects}
        click.echo(json.dumps(whole, indent=4))
        return

    import yaml

    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: object) -> bool:
            return True

    def represent(dumper: Dumper, text: str) -> yaml.ScalarNode:
        style = "|" if "\n" in text else '"' if _AMBIGUOUS.fullmatch(text) else None
        return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)

    Dumper.add_representer(str, represent)
    click.echo(yaml.dump_all(objects, Dumper=Dumper, sort_keys=False, width=10**6), nl=False)
