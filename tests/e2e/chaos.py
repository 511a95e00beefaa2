"""Seeded random faults. A seed fixes which come in what order and for how long, but not how they race."""

import random
import signal
import time
from contextlib import ExitStack

from elasticjob.controller.kube.client import path
from tests.e2e.cluster import WORKER_NODES, hack
from tests.e2e.probe_job import HEARTBEAT_TIMEOUT
from tests.support.processes import send_signal
from tests.support.waiting import until

KINDS_OF_FAULT = 16
CHILDREN = ("endpointslices", "services", "networkpolicies", "secrets")


class Chaos:
    """Each fault takes a job, a number from 0 to 1 to choose with, and the stack that will mend it."""

    def __init__(self, cluster, jobs, seed, s3=None):
        self._cluster, self._jobs, self._chance, self._s3 = cluster, jobs, random.Random(seed), s3
        self._deck = []

    def strike(self, count):
        """That many faults at once. Some are mended before they can be noticed, and some after."""
        with ExitStack() as mend:
            for _ in range(count):
                fault, job, choice = self._draw(), self._chance.choice(self._jobs), self._chance.random()
                print(f"{time.strftime('%X')} {fault.__name__} {job.name}", flush=True)
                fault(job, choice, mend)
                time.sleep(self._chance.uniform(0, 1))
            time.sleep(self._chance.uniform(0, 2 * HEARTBEAT_TIMEOUT))

    def _draw(self):
        """From a shuffled deck that begins with one of every kind, for short runs. The control plane's are rarer."""
        if not self._deck:
            of_jobs = [self.kill_pod, self.delete_pod, self.freeze_pod, self.cut_link, self.lose_etcd]
            of_jobs += [self.scale, self.suspend, self.break_link, self.cut_one_way, self.cut_from_etcd]
            of_jobs += [self.freeze_briefly, self.slow_webhook, self.delete_child, self.fill_folder]
            of_jobs += [self.freeze_bucket] if self._s3 else []
            for part in ([*of_jobs, self.kill_leader, self.restart_api_server], of_jobs):
                self._deck += self._chance.sample(part, len(part))
        return self._deck.pop(0)

    def kill_pod(self, job, choice, _):
        """As when a machine is taken away. A container that dies with its pod in place is the job's own failure."""
        if pod := self._running(job, "worker", choice):
            self._cluster.delete_pod(job, pod, grace=0)
            send_signal(self._cluster.processes(pod), signal.SIGKILL)

    def delete_pod(self, job, choice, _):
        if pod := self._running(job, "worker", choice):
            self._cluster.delete_pod(job, pod)

    def freeze_pod(self, job, choice, mend):
        if pod := self._running(job, "worker", choice):
            pids = self._cluster.processes(pod)
            send_signal(pids, signal.SIGSTOP)
            mend.callback(send_signal, pids, signal.SIGCONT)

    def cut_link(self, _, choice, mend):
        mend.enter_context(self._cluster.cut(WORKER_NODES[int(choice * len(WORKER_NODES))]))

    def freeze_briefly(self, job, choice, _):
        """For about as long as its peers wait before they give it up."""
        with ExitStack() as mend:
            self.freeze_pod(job, choice, mend)
            time.sleep(0.2 + choice)

    def break_link(self, job, choice, mend):
        mend.enter_context(self._cluster.link_broken(job, *self._pair(job, choice)))

    def cut_one_way(self, job, choice, mend):
        mend.enter_context(self._cluster.blocked(job, *self._pair(job, choice)))

    def cut_from_etcd(self, job, choice, mend):
        pods = [self._running(job, role, choice) or None for role in ("worker", "rendezvous")]
        mend.enter_context(self._cluster.blocked(job, *pods))

    def slow_webhook(self, job, _, mend):
        mend.enter_context(self._cluster.slow_webhook(job, 8))

    def delete_child(self, job, choice, _):
        plural = CHILDREN[int(choice * len(CHILDREN))]
        for name in job.children(plural):
            self._cluster.api.send("DELETE", path(plural, job.namespace, name))

    def fill_folder(self, _job, _choice, mend):
        mend.enter_context(self._cluster.small_disk_full())

    def freeze_bucket(self, _job, _choice, mend):
        mend.enter_context(self._s3.frozen())

    def lose_etcd(self, job, choice, _):
        if pod := self._running(job, "rendezvous", choice):
            send_signal(self._cluster.processes(pod), signal.SIGKILL)

    def kill_leader(self, *_):
        pod = until(self._cluster.leader, "a leader")
        send_signal(self._cluster.processes(pod), signal.SIGKILL)
        # Its replacement starts at once, where the kubelet would back off for longer at each death.
        self._cluster.api.send("DELETE", f"/api/v1/namespaces/elasticjob/pods/{pod}")

    def restart_api_server(self, *_):
        hack("restart-api")

    def scale(self, job, choice, _):
        spec = self._cluster.api.get(job.path)["spec"]
        others = [n for n in range(spec["minNodes"], spec["maxNodes"] + 1) if n != spec["replicas"]]
        job.edit(replicas=others[int(choice * len(others))])

    def suspend(self, job, _, mend):
        job.edit(suspend=True)
        mend.callback(job.edit, suspend=False)

    def _pair(self, job, choice):
        """Two members, or as many as there are and then None."""
        return [*random.Random(choice).sample(members := job.members(), min(2, len(members))), None, None][:2]

    def _running(self, job, role, choice):
        """One of the job's pods, once it has one. A suspended job may have none."""

        def candidates():
            return sorted(name for name in job.children("pods", role) if self._cluster.processes(name))

        job.until(lambda: candidates() or self._cluster.api.get(job.path)["spec"]["suspend"], f"a {role}", 180)
        return (pods := candidates()) and pods[int(choice * len(pods))]
