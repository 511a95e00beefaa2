"""Sums of Kubernetes' quantities."""

from collections import Counter
from decimal import Decimal
from typing import Any

from kubernetes.utils import parse_quantity

from elasticjob.api.model import Json


def parse(quantity: object) -> Decimal:
    return Decimal(parse_quantity(quantity))


def requests_of(pod_spec: Json, pods: int) -> dict[str, str]:
    """What that many such pods ask of a scheduler. Init containers run one at a time, beside any earlier sidecar."""
    lasting, peak = Counter[Any](), Counter[Any]()
    for container in pod_spec.get("initContainers") or []:
        peak |= lasting + _requests(container)
        if container.get("restartPolicy") == "Always":
            lasting += _requests(container)
    for container in pod_spec["containers"]:
        lasting += _requests(container)
    total = {**(lasting | peak), **_requests(pod_spec)}
    return {name: f"{Decimal(amount * pods).normalize():f}" for name, amount in total.items()}


def _requests(holder: Json) -> Counter[Any]:
    resources = holder.get("resources") or {}
    asked = (resources.get("limits") or {}) | (resources.get("requests") or {})
    return Counter[Any]({name: parse(amount) for name, amount in asked.items()})
