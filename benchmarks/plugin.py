"""How soon the plugin answers, with its modules compiled as an installation leaves them."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.table import Table
from tests.support import servers
from tests.support.api import ROOT, Job, manifest


def measure(repeats):
    with tempfile.TemporaryDirectory() as folder, servers.control_plane(Path(folder)) as api:
        Job(api, "default", manifest())
        env = os.environ | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPYCACHEPREFIX": folder,
        }
        env.pop("PYTHONDONTWRITEBYTECODE", None)

        def seconds(*words):
            def once():
                started = time.monotonic()
                subprocess.run(
                    ["kubectl", *words, f"--kubeconfig={api.kubeconfig}"], env=env, check=True, capture_output=True
                )
                return time.monotonic() - started

            once()
            return median(once() for _ in range(repeats))

        table, baseline = Table("Command", "Until it exits"), seconds("get", "ej", "job")
        table.add("kubectl get ej", f"{baseline:.2f} s")
        for words in (["--help"], ["status", "job"], ["convert", "-f", ROOT / "examples/migration/pytorchjob.yaml"]):
            taken = seconds("elasticjob", *words)
            table.add(f"kubectl elasticjob {words[0]}", f"{taken:.2f} s ({taken / baseline:.1f}x)")
            table.ratio(words[0], of=taken, to=baseline)
    yield table
