"""A real S3 server, SeaweedFS, with one bucket and a user who may use it but may make no other."""

import json
import random
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager

from tests.support import servers
from tests.support.processes import send_signal, with_arguments
from tests.support.waiting import until

BUCKET, KEY, SECRET = "runs", "tester", "for-tests-only"
_ASK = """import sys, urllib3
answer = urllib3.request(sys.argv[2], sys.argv[1], body=b"x", headers={"Accept": "application/json"}, retries=False)
print(answer.data.decode())
sys.exit(answer.status >= 300)"""
_FETCH = "import sys, urllib3; sys.stdout.buffer.write(urllib3.request('GET', sys.argv[1]).data)"


class S3:
    """`prefix` is the command that puts the server on the network where `host` is."""

    def __init__(self, folder, host="127.0.0.1", prefix=()):
        self._folder, self._host, self._prefix = folder, host, list(map(str, prefix))
        names = [f"{part}port{kind}" for part in ("master.", "volume.", "filer.", "s3.") for kind in ("", ".grpc")]
        # The kernel may name one free port twice, or give it to a connection. So these are below its range.
        self._ports = dict(zip(names, random.SystemRandom().sample(range(20_000, 30_000), len(names)), strict=True))
        self._running = ExitStack()
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://{host}:{self._ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def __enter__(self):
        self._folder.mkdir(exist_ok=True)
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        user = {"name": KEY, "credentials": credentials, "actions": ["Read", "Write", "List"]}
        (self._folder / "users.json").write_text(json.dumps({"identities": [user]}))
        flags = self._ports | {
            "ip": self._host,
            "s3.config": self._folder / "users.json",
            "s3.port.iceberg": 0,
            "master.peers": "none",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 100,
            "filer.localSocket": self._folder / "filer.sock",
            "s3.localSocket": self._folder / "s3.sock",
        }
        command = [*self._prefix, "weed", "server", "-s3", f"-dir={self._folder}"]
        command += [f"-{name}={value}" for name, value in flags.items()]
        with self._running as stack:
            stack.enter_context(servers.running(command, self._folder / "log", cwd=self._folder))
            stack.callback(self._signal, signal.SIGKILL)
            until(self._has_made_the_bucket, "SeaweedFS", explain=(self._folder / "log").read_text, interval=0.3)
            self._running = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._running.close()

    @contextmanager
    def frozen(self):
        self._signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal(signal.SIGCONT)

    def checkpoints(self, folder):
        """Those in that folder of the bucket, whole or not. SeaweedFS keeps emptied folders for a while."""
        return [name for name in self._names(folder) if name.endswith(".pt") or self._names(f"{folder}/{name}")]

    def fetch(self, name):
        url = f"http://{self._host}:{self._ports['filer.port']}/buckets/{BUCKET}/{name}"
        return subprocess.run(
            [*self._prefix, sys.executable, "-c", _FETCH, url], capture_output=True, check=True
        ).stdout

    def _names(self, folder):
        listing = self._ask_filer(f"{folder}/?limit=1000", "GET")
        entries = (
            json.loads(listing.stdout)["Entries"] if listing.stdout.startswith("{") and not listing.returncode else None
        )
        return sorted(entry["FullPath"].rpartition("/")[2] for entry in entries or ())

    def _has_made_the_bucket(self):
        is_listening = "Start Seaweed S3 API Server" in (self._folder / "log").read_text()
        return is_listening and self._ask_filer("ready", "PUT").returncode == 0

    def _ask_filer(self, path, method):
        url = f"http://{self._host}:{self._ports['filer.port']}/buckets/{BUCKET}/{path}"
        return subprocess.run([*self._prefix, sys.executable, "-c", _ASK, url, method], capture_output=True, text=True)

    def _signal(self, number):
        send_signal(with_arguments("weed", f"-dir={self._folder}"), number)
