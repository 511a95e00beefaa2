"""Defines a job's children, which are the Kubernetes objects that it owns, as the rules ask for them."""

from dataclasses import dataclass
from enum import StrEnum

HALTED = "halted"  # the state of a pod whose containers are stopped, and which is kept for its log


class Kind(StrEnum):
    """The kinds of child, by their plural names in the API."""

    WORKLOAD = "workloads"
    POD_GROUP = "podgroups"
    SECRET = "secrets"
    NETWORK_POLICY = "networkpolicies"
    SERVICE = "services"
    ENDPOINT_SLICE = "endpointslices"
    POD = "pods"


@dataclass(frozen=True)
class Child:
    """A child that the job should have. It is created if it is missing, and updated if its state is another."""

    kind: Kind
    name: str
    state: object = None  # such as a PodGroup's size, or the address in an EndpointSlice
    # These are for a new pod: its role, and a worker's way to etcd or a marker's machine.
    role: str = ""
    etcd_address: str = ""
    node: str = ""
