"""Simulated members: the real rendezvous clients, many to a process, with no workers behind them."""

import ssl
import sys
import threading
import time
from dataclasses import replace

from elasticjob.agent.session import Endpoint, EtcdSession
from elasticjob.protocol.records import PROTOCOL, Outcome, Registration


class Member:
    """Obeys each order at once."""

    def __init__(self, endpoint, pod, heartbeat_timeout):
        self._pod, self._registration = pod, Registration("10.244.100.100", 40000, procs=8, protocol=PROTOCOL)
        self._session = EtcdSession(endpoint, pod, heartbeat_timeout, self._obey)
        self._session.publish(self._registration)
        self._session.start()

    def end_round(self, result):
        self._registration = replace(self._registration, running=False, port=self._registration.port + 1)
        self._session.publish(self._registration, Outcome(self._registration.round, result, exit_code=1))

    def _obey(self):
        order = self._session.round
        if order is None:
            return
        if order.stop and self._registration.running:
            self.end_round("stopped")
        elif any(pod == self._pod for pod, _, _ in order.members):
            self._registration = replace(self._registration, round=order.number, running=True)
            self._session.publish(self._registration)


def run_ours(port, folder, pods, heartbeat_timeout, orders):
    """The first one fails whenever something arrives in `orders`."""
    sys.setswitchinterval(0.1)  # or threads that wait for the interpreter would take all its time
    tls = ssl.create_default_context(cafile=folder / "ca.crt")
    tls.load_cert_chain(folder / "client.crt", folder / "client.key")
    endpoint, members = Endpoint(["127.0.0.1"], port, "localhost", tls), []
    for pod in pods:
        members.append(Member(endpoint, pod, heartbeat_timeout))
        time.sleep(0.1)  # two cores can't shake hands for all at once
    while orders.get():
        members[0].end_round("failed")


def run_pytorchs(port, folder, count, results):
    """One round of PyTorch's handler. Its store is in memory, so only the rendezvous itself is counted."""
    import os

    import etcd
    from torch.distributed import HashStore
    from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler
    from torch.distributed.elastic.rendezvous.etcd_rendezvous_backend import EtcdRendezvousBackend

    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    tls = {"protocol": "https", "cert": (f"{folder}/client.crt", f"{folder}/client.key"), "ca_cert": f"{folder}/ca.crt"}
    sys.setswitchinterval(0.1)
    store, threads = HashStore(), []
    for _ in range(count):
        backend = EtcdRendezvousBackend(etcd.Client("localhost", port, **tls), "run", "/rendezvous")
        handler = DynamicRendezvousHandler.from_backend("run", store, backend, count, count, local_addr="127.0.0.1")
        threads.append(threading.Thread(target=handler.next_rendezvous, daemon=True))
    results.put("ready")
    started = time.monotonic()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    results.put(time.monotonic() - started)
