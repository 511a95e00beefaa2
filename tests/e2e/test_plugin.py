"""From a script or an old manifest to a finished job, with the plugin."""

import re
import subprocess

from tests.support.api import ROOT
from tests.support.waiting import until

COUNTER = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("last words")))
print("\\x1b[2J[bold]", sys.argv[1])
for number in range(600 if os.environ["HOSTNAME"].endswith("-0") else 3):
    print("line", number)
    time.sleep(0.1)
"""


def plugin(cluster, *words):
    return ["kubectl", "elasticjob", "--kubeconfig", cluster.api.kubeconfig, "-n", cluster.namespace, *map(str, words)]


def test_run_follows_a_local_script_across_a_replaced_pod(cluster, tmp_path):
    (script := tmp_path / "count.py").write_text(COUNTER)
    words = ["run", "job", "--image", cluster.trainer_image, "--nodes=1", "--script", script, "--follow", "--", "hello"]
    log = tmp_path / "log"
    with (
        log.open("w") as output,
        subprocess.Popen(plugin(cluster, *words), stdout=output, stderr=subprocess.PIPE) as run,
    ):
        try:
            until(lambda: "line 20" in log.read_text(), "the first pod's log")
            cluster.api.kubectl(
                "delete", "pod", "-n", cluster.namespace, "-l", "elasticjob.dev/role=worker", "--wait=false"
            )
            news = run.communicate(timeout=120)[1].decode()
        finally:
            run.kill()
    assert (run.returncode, news.splitlines()[-1]) == (0, "Succeeded: Every node of round 2 finished.")
    text = log.read_text()
    first, second = (re.findall(rf"^\[worker-{number}] line (\d+)", text, re.MULTILINE) for number in (0, 1))
    assert (first, second) == ([str(number) for number in range(len(first))], ["0", "1", "2"])
    assert "[worker-0] last words" in text
    assert r"[worker-1] \x1b[2J[bold] hello" in text
    assert subprocess.check_output(plugin(cluster, "logs", "job", "--rank=0"), text=True).count("\nline ") == 3
    assert "PodLost" in subprocess.check_output(plugin(cluster, "status", "job"), text=True)


def test_a_converted_job_of_each_kind_trains_at_its_old_size(cluster):
    for sample in ("pytorchjob", "torchelastic"):
        converted = subprocess.check_output(
            plugin(cluster, "convert", "-f", ROOT / f"examples/migration/{sample}.yaml")
        )
        cluster.api.kubectl("apply", "-f", "-", stdin=converted.decode())
    cluster.api.kubectl("wait", "-n", cluster.namespace, "ej", "--all", "--for=condition=Succeeded", "--timeout=150s")
    for name in ("reviews", "photos"):
        assert subprocess.check_output(plugin(cluster, "logs", name), text=True).count("] world 2") == 2
