"""The operator's connection to one job's current etcd."""

import base64
from collections.abc import Callable, Mapping

from elasticjob.api.job import ElasticJob
from elasticjob.api.terms import Reason
from elasticjob.controller.etcd import certificates
from elasticjob.controller.etcd import manifests as etcd
from elasticjob.controller.kube import client
from elasticjob.controller.kube.client import Kube
from elasticjob.controller.kube.throttle import JobThrottle
from elasticjob.controller.kube.tunnel import Tunnel
from elasticjob.controller.launchers.managed.feed import Feed as ManagedFeed
from elasticjob.controller.launchers.torchrun.feed import Feed as TorchrunFeed
from elasticjob.controller.objects import common
from elasticjob.controller.planning.decision import Announce, Edit, Order
from elasticjob.controller.planning.snapshot import Phase, Pod
from elasticjob.controller.planning.view import Outage, UnreachableError, UnreadableError, View
from elasticjob.protocol.records import Round


class EtcdLink:
    """Keeps a `Feed`, which follows etcd's contents, connected to the etcd pod that the job's status names."""

    def __init__(self, api: Kube, throttle: JobThrottle, tunnelled: bool, on_change: Callable[[str], None]) -> None:
        self._api, self._throttle, self._tunnelled, self._on_change = api, throttle, tunnelled, on_change
        self.certificates: Mapping[str, str] | None = None  # as last read from the job's Secret
        self._pod_uid: str | None = None
        self._feed: ManagedFeed | TorchrunFeed | None = None
        self._tunnel: Tunnel | None = None

    async def view(self, job: ElasticJob, pods: Mapping[str, Pod]) -> View | Outage | None:
        """Returns a view of etcd's contents, or the outage. It first connects if the status names another etcd pod."""
        pod = pods.get(job.status.rendezvous.pod_name) if job.status.rendezvous else None
        if pod is None or pod.phase is not Phase.RUNNING or pod.address is None:
            self.close()
            return None
        if pod.uid != self._pod_uid:
            self.close()
            await self._connect(job, pod, pod.address)
        if self._feed is None:
            return Outage(Reason.UNREACHABLE, f"its Secret, {etcd.name(job)}, is gone")
        return self._feed.view(by_address(pods))

    async def apply(self, change: Edit | Order) -> None:
        """Writes to etcd. If that fails, the job is woken to decide again."""
        self._throttle.require_leadership()
        try:
            match self._feed, change:
                case (TorchrunFeed() as torchrun, Edit() as edit):
                    await torchrun.apply(edit)
                case (ManagedFeed() as managed, Round() as order):
                    await managed.apply(order)
                case (ManagedFeed() as managed, Announce(order=announced)):
                    await managed.announce(announced)
        except (UnreachableError, UnreadableError):
            self._on_change("a write to etcd failed")  # the next pass sees the outage, or tries again

    def close(self) -> None:
        for part in (self._feed, self._tunnel):
            if part:
                part.close()
        self._pod_uid = self._feed = self._tunnel = None

    async def _connect(self, job: ElasticJob, pod: Pod, ip: str) -> None:
        namespace = job.metadata.namespace
        secret = await self._api.get(client.path("secrets", namespace, etcd.name(job)))
        if secret and common.owner_uid(secret) == job.metadata.uid:
            self.certificates = {name: base64.b64decode(data).decode() for name, data in secret["data"].items()}
            tls = certificates.client_context(self.certificates)
            if self._tunnelled:
                self._tunnel = await Tunnel(self._api, namespace, pod.name, etcd.PORT).open()
            address = self._tunnel.address if self._tunnel else (ip, etcd.PORT)
            timeout = job.spec.heartbeat_timeout_seconds
            if job.spec.managed:
                self._feed = ManagedFeed(address, etcd.host(job), tls, timeout, self._on_change)
            else:
                self._feed = TorchrunFeed(address, etcd.host(job), tls, pod.name, timeout, self._on_change)
        self._pod_uid = pod.uid


def by_address(pods: Mapping[str, Pod]) -> dict[str, str]:
    """Returns pod names by IP address. A running pod wins over an ended one that still shows the same address."""
    ordered = sorted(pods.values(), key=lambda pod: (pod.phase is not Phase.ENDED, not pod.deleting, -pod.age))
    return {pod.address: pod.name for pod in ordered if pod.address}
