"""Shares what is known about the cluster among all jobs' loops."""

from collections.abc import Sequence

from elasticjob.controller.kube.client import Kube
from elasticjob.controller.membership.budgets import Budgets
from elasticjob.controller.membership.machines import Machines
from elasticjob.controller.objects.optional_children import OptionalChildren, Resource
from elasticjob.controller.queueing.kueue.default_queue import DefaultQueues
from elasticjob.controller.settings import Settings


class ClusterFacts:
    """The cluster's machines, Workloads and PodGroups, and a few other facts. None needs to outlive the process."""

    def __init__(self, api: Kube, settings: Settings, namespaces: Sequence[str] = ()) -> None:
        self.machines = Machines(api, settings.removal_taints, settings.fault_conditions, settings.topology_labels)
        self.budgets, self.default_queues = Budgets(api, namespaces), DefaultQueues(api)
        self.etcd_needs_a_user = False  # a kubelet has refused to run etcd's image as root
        self.jobs = 0  # how many this replica runs
        self._api, self._retry_seconds = api, settings.timeouts.missing_kind
        self._children: dict[tuple[Resource, str], OptionalChildren] = {}

    def children(self, kind: Resource, namespace: str) -> OptionalChildren:
        if (kind, namespace) not in self._children:
            self._children[kind, namespace] = OptionalChildren(self._api, kind, namespace, self._retry_seconds)
        return self._children[kind, namespace]
