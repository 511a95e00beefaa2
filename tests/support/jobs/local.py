"""A job on the local backend: the real rules with real agents, and no cluster."""

import asyncio
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

import yaml

from elasticjob.api.spec import Spec
from elasticjob.rehearsal.local.job import running
from tests.support.api import ROOT, manifest
from tests.support.jobs.probed import Probed

PROBE = ROOT / "tests/e2e/scripts/probe.py"


class LocalJob(Probed):
    """Its passes are made by another thread, so that a test can wait as it does on the cluster."""

    def __init__(self, folder, backend, loop):
        self.use_folder(folder)
        self._backend, self._loop = backend, loop

    @property
    def status(self):
        return self._backend.job.status.to_json()

    @property
    def run_id(self):
        return self._backend.job.child_name("run")

    @property
    def running_pods(self):
        return {name for name, node in list(self._backend.nodes.items()) if node.facts().active and node.log.exists()}

    def edit(self, **fields):
        self._call(lambda: self._backend.edit(**fields))

    def make_room_for(self, nodes):
        self._call(lambda: self._backend.make_room_for(nodes))

    def delete_pod(self, pod):
        self._call(self._backend.nodes[pod].delete)

    def kill_pod(self, pod):
        self._call(lambda: self._backend.nodes[pod].delete(0))

    def lose_all_nodes(self):
        asyncio.run_coroutine_threadsafe(self._backend.lose_all_nodes(), self._loop).result()

    @contextmanager
    def without_the_operator(self):
        """Keeps the rules' decisions from taking effect, as when the job has been deleted."""

        async def refuse(_):
            await asyncio.sleep(0.1)
            return False

        self._backend.write_status = refuse
        try:
            yield
        finally:
            del self._backend.write_status
            self.edit()

    def events(self, reason):
        return [event.message for event in self._backend.events if event.reason == reason]

    def log(self, pod):
        return self._backend.nodes[pod].log.read_text()

    def explain(self):
        events = [f"{event.reason}: {event.message}" for event in self._backend.events]
        logs = [f"--- {name}\n{node.log_tail()}" for name, node in self._backend.nodes.items()]
        return "\n".join([yaml.safe_dump(self.status, width=200), *events, *logs])

    def _call(self, function):
        async def call():
            function()

        asyncio.run_coroutine_threadsafe(call(), self._loop).result()


@contextmanager
def local_job(folder, env=(), command=None, resources=None, **spec):
    """Runs the probe or that command, with these fields in its spec."""
    command = command or [sys.executable, str(PROBE), str(folder)]
    container = {"command": command, "env": [{"name": name, "value": value} for name, value in dict(env).items()]}
    spec = Spec.model_validate(manifest(container=container | {"resources": resources or {}}, **spec)["spec"])
    jobs, has_begun, may_end = [], threading.Event(), threading.Event()

    async def run(home):
        async with running("job", spec, home, folder) as backend:
            jobs.append(LocalJob(folder, backend, asyncio.get_running_loop()))
            has_begun.set()
            await asyncio.to_thread(may_end.wait)

    with tempfile.TemporaryDirectory() as home:  # pytest's own folders are too deep for sockets
        (thread := threading.Thread(target=asyncio.run, args=[run(Path(home))])).start()
        try:
            assert has_begun.wait(30)
            yield jobs[0]
        finally:
            may_end.set()
            thread.join()
