"""Parses and adds up Kubernetes resource quantities."""

from collections import defaultdict
from contextlib import suppress
from decimal import Decimal

from kubernetes.utils import parse_quantity

from elasticjob.api.model import Json
from elasticjob.controller.kube.client import RefusedError

# Kubernetes' own range. Far outside it, writing a number out in full would hold up the operator's only thread.
_SMALLEST, _LARGEST = Decimal("1e-9"), 2**63 - 1
_MAX_LENGTH = 64


def parse(quantity: object) -> Decimal:
    """Returns the quantity's value, or raises `RefusedError` for one that no pod could ask for."""
    with suppress(ValueError, ArithmeticError):
        if len(str(quantity)) <= _MAX_LENGTH:
            value = Decimal(parse_quantity(quantity))
            if value == 0 or _SMALLEST <= value <= _LARGEST:
                return value or Decimal(0)
    raise RefusedError(
        f"The template's resources have {quantity!s:.{_MAX_LENGTH}}. A quantity must be 0, or from 1n to 2^63 - 1, "
        f"in at most {_MAX_LENGTH} characters."
    )


def requests_of(pod_spec: Json, pods: int) -> dict[str, str]:
    """Returns the total resource requests of that many such pods, as a scheduler counts them.

    Init containers run one at a time, alongside any sidecar that started before them.
    """
    lasting, peak = defaultdict[str, Decimal](Decimal), defaultdict[str, Decimal](Decimal)
    containers = [(each, each.get("restartPolicy") == "Always") for each in pod_spec.get("initContainers") or []]
    for container, lasts in (*containers, *((each, True) for each in pod_spec["containers"])):
        for name, amount in _requests(container).items():
            peak[name] = max(peak[name], lasting[name] + amount)
            if lasts:
                lasting[name] += amount
    total = {name: amount for name, amount in peak.items() if amount} | _requests(pod_spec)
    return {name: f"{(amount * pods).normalize():f}" for name, amount in total.items()}


def _requests(holder: Json) -> dict[str, Decimal]:
    resources = holder.get("resources") or {}
    asked = (resources.get("limits") or {}) | (resources.get("requests") or {})
    return {name: parse(amount) for name, amount in asked.items()}
