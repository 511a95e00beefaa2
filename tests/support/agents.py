"""Real agents on a real etcd, installed and started as in a pod. The test plays the operator."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import urllib3

from elasticjob.agent.install import install
from elasticjob.agent.session import Endpoint
from elasticjob.controller.etcd.certificates import client_context
from elasticjob.protocol import etcd_gateway, records
from elasticjob.protocol.records import Outcome, Registration, Round
from tests.support import servers
from tests.support.processes import send_signal, with_variable
from tests.support.waiting import until

# `make compat` points this at other releases of Python and torch.
BIN = Path(os.environ.get("AGENT_PYTHON", sys.executable)).parent
_INHERITED = ("RES_OPTIONS", "TEST_DEVICE", "NCCL_", "LD_")


class Stage:
    def __init__(self, folder):
        self.folder, self.port, self.undo = folder, servers.free_port(), ExitStack()
        self.tls = client_context(servers.write_certificates(folder))
        self.endpoint = Endpoint(["127.0.0.1"], self.port, "localhost", self.tls)
        self.agents, self.patience = {}, 90
        self.mode = {}  # the fields of every order that say how the script is run
        self._number, self.coming = 0, Round(0)
        self._http = urllib3.PoolManager(ssl_context=self.tls, timeout=10)
        self.start_etcd()

    def start_etcd(self):
        self.etcd = self.undo.enter_context(servers.job_etcd(self.folder, self.port))

    def call(self, path, body):
        return etcd_gateway.parse(
            self._http.request("POST", f"https://localhost:{self.port}/v3/{path}", json=body).data
        )

    def put(self, key, value):
        self.call("kv/txn", {"success": [etcd_gateway.put(key, value)]})

    def read(self, kind, key):
        found = etcd_gateway.listed(self.call("kv/range", etcd_gateway.select(key)))
        return records.decode(kind, found[0].value) if found else None

    def registration(self, pod):
        return self.read(Registration, records.MEMBERS + pod)

    def until(self, condition, what):
        def logs():
            return "\n".join(self.log(pod)[-3000:] for pod in self.agents)

        return until(condition, what, self.patience, logs, interval=0.08)

    def begin(self, *pods, before=lambda: None, **fields):
        """Order a round of these, once all are ready for it."""

        def ready():
            reports = [self.registration(pod) for pod in pods]
            return all(r and not r.running and r.round == self._number for r in reports) and reports

        reports = self.until(ready, "the members to be ready")
        self._number += 1
        members = tuple((pod, r.procs, r.role) for pod, r in zip(pods, reports, strict=True))
        order = Round(self._number, members=members, host=reports[0].host, port=reports[0].port, **self.mode | fields)
        before()
        self.put(records.ROUND, records.encode(order))
        return order

    def announce(self, *pods):
        """Has these prepare the next round. With none, it is called off."""
        if not pods:
            self.call("kv/txn", {"success": [etcd_gateway.delete(records.NEXT_ROUND)]})
            return
        reports = [self.until(lambda pod=pod: self.registration(pod), f"{pod} to register") for pod in pods]
        members = tuple((pod, r.procs, r.role) for pod, r in zip(pods, reports, strict=True))
        place = {"host": reports[0].host, "port": reports[0].next_port} | self.mode
        self.coming = Round(self._number + 1, members=members, preparation=self.coming.preparation + 1, **place)
        self.put(records.NEXT_ROUND, records.encode(self.coming))

    def until_prepared(self, *pods):
        pods, number = pods or [pod for pod, _, _ in self.coming.members], self.coming.preparation
        self.until(lambda: all(self.registration(pod).prepared == number for pod in pods), f"{pods} to prepare")

    def switch(self, **fields):
        self._number += 1
        self.put(records.ROUND, records.encode(order := replace(self.coming, **fields)))
        return order

    def stop(self, how, grace=60, **fields):
        self.put(records.ROUND, records.encode(Round(self._number, how, grace, **self.mode | fields)))

    def outcome(self, pod):
        def current():
            found = self.read(Outcome, records.OUTCOMES + pod)
            return found and found.round == self._number and found

        return self.until(current, f"{pod}'s outcome")

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def note(self, name):
        """What a script wrote as JSON to that file."""

        def written():
            with suppress(FileNotFoundError, ValueError):
                return [json.loads((self.folder / name).read_text())]

        (value,) = self.until(written, name)
        (self.folder / name).unlink()
        return value

    def launch(self, pod, *command, warm=False, **env):
        home = self.folder / f"{pod}.home"
        install(home)
        env = {
            "PATH": f"{BIN}:/usr/bin:/bin",
            "GLOO_SOCKET_IFNAME": "lo",
            "OPENBLAS_NUM_THREADS": "1",  # NumPy's threads would spin through each import of torch
            "ELASTICJOB_ETCD": f"localhost:{self.port}",
            "ELASTICJOB_ETCD_ADDRESS": "127.0.0.1",
            "ELASTICJOB_TLS": str(self.folder),
            "ELASTICJOB_RUN_ID": "run",
            "ELASTICJOB_POD_NAME": pod,
            "ELASTICJOB_POD_IP": "127.0.0.1",
            "ELASTICJOB_HEARTBEAT_TIMEOUT": "3",
            "ELASTICJOB_WARM_START": str(warm).lower(),
            "PET_RDZV_BACKEND": "elasticjob",
            **{name: value for name, value in os.environ.items() if name.startswith(_INHERITED)},
        } | env
        with (self.folder / f"{pod}.log").open("w") as log:
            process = subprocess.Popen([home / "launch", *command], cwd=self.folder, env=env, stdout=log, stderr=log)
        self.agents[pod] = process
        self.undo.callback(process.wait)
        self.undo.callback(self.signal, pod, signal.SIGKILL)
        return process

    def signal(self, pod, number):
        """To every process of that agent, as if to a whole machine."""
        send_signal(with_variable(f"ELASTICJOB_HOME={self.folder}/{pod}.home"), number)
        self.agents[pod].send_signal(number)

    def log(self, pod):
        return (self.folder / f"{pod}.log").read_text()
