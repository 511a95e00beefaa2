"""The operator as a process on this machine."""

import json
import sys
from contextlib import contextmanager, suppress

import urllib3
from prometheus_client.parser import text_string_to_metric_families

from tests.support import servers
from tests.support.waiting import until


class Operator:
    def __init__(self, process, port, log):
        self.process, self.port, self.log = process, port, log

    def get(self, where):
        return urllib3.request("GET", f"http://127.0.0.1:{self.port}{where}", retries=False, timeout=10)

    def metric(self, name, **labels):
        """None if there is no such series, or no answer."""
        with suppress(urllib3.exceptions.HTTPError):
            families = text_string_to_metric_families(self.get("/metrics").data.decode())
            samples = (sample for family in families for sample in family.samples if sample.name == name)
            return next((sample.value for sample in samples if sample.labels == labels), None)

    @property
    def leads(self):
        return self.metric("elasticjob_leader") == 1

    def until(self, condition, what):
        return until(condition, what, explain=lambda: self.log.read_text()[-4000:])


@contextmanager
def running(kubeconfig, folder, *flags, **settings):
    port = servers.free_port()
    command = [sys.executable, "-m", "elasticjob.controller", f"--kubeconfig={kubeconfig}", f"--health-port={port}"]
    log = folder / f"operator-{port}.log"
    with servers.running([*command, f"--settings={json.dumps(settings)}", *flags], log, cwd=folder) as process:
        yield Operator(process, port, log)
