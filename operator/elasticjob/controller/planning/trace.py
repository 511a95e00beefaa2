"""Describes what a rule has done to a plan, for the debug log."""

from collections.abc import Iterator
from typing import Any

from elasticjob.api.model import Json
from elasticjob.controller.planning.decision import describe
from elasticjob.controller.planning.plan import Plan

_MOST_CHANGES = 20
_KEYS = {"workers": "name", "conditions": "type", "history": "round"}


def outline(plan: Plan) -> Json:
    """Returns what a rule can change, as nested dictionaries. Lists are keyed, so that a removal is one difference."""
    status = plan.status.to_json()
    for name, key in _KEYS.items():
        status[name] = {item.pop(key): item for item in status[name]}
    return {
        "status": status,
        "action": dict.fromkeys(map(describe, plan.actions), "added"),
        "event": {f"{event.reason} ({number})": "added" for number, event in enumerate(plan.events, start=1)},
        "drained": dict.fromkeys(plan.drained, "added"),
        "stop": plan.stop,
        "interruption": plan.interruption,
    }


def changes(before: Json, after: Json) -> str:
    """Describes the differences between two outlines in one line, which is empty if there are none."""
    found = list(_differences("", before, after))
    more = [f"and {len(found) - _MOST_CHANGES} more"] if len(found) > _MOST_CHANGES else []
    return "; ".join(found[:_MOST_CHANGES] + more)


def _differences(path: str, before: Any, after: Any) -> Iterator[str]:
    if before == after:
        return
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            yield from _differences(f"{path}.{key}" if path else key, before.get(key), after.get(key))
    elif after is None:
        yield f"{path}: removed"
    else:
        yield f"{path}: {after}" if before is None else f"{path}: {before} -> {after}"
