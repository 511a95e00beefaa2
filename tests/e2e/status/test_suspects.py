"""With default settings and an unchanged script, the status names what holds a job up."""

import json
import subprocess

from tests.e2e.cluster import SCRIPTS
from tests.e2e.test_plugin import plugin


def test_a_slow_rank_a_hang_and_lost_work_show_in_the_status_the_stacks_and_the_report(cluster, tmp_path):
    def prepare(folder):
        (folder / "trouble").write_text(json.dumps({"rank": 1, "factor": 5}))

    def suspect(reason):
        def found():
            return next((entry for entry in job.status.get("suspects", []) if entry["reason"] == reason), None)

        return job.until(found, f"a suspect that is {reason}")

    script = SCRIPTS / "troubled.py"
    job = cluster.run(script=script, prepare=prepare, minNodes=1, maxNodes=2, heartbeatTimeoutSeconds=20, warm=True)
    _, second = job.until_training(2)
    slow = suspect("Slow")
    assert (slow["rank"], slow["podName"], slow["nodeName"]) == (1, second, job.node_of(second))
    assert "as slow as the others, in computing" in slow["message"]

    job.order("trouble", json.dumps({"rank": 1, "hang": "sleep"}))
    line = 1 + next(n for n, text in enumerate(script.read_text().splitlines()) if "# hangs here" in text)
    hung = suspect("Hung")
    assert any(f"Rank 1 is at /shared/train.py:{n} in suffer" in hung["message"] for n in (line, line + 1))
    assert (job.condition("Progressing")["status"], job.status["progress"]["stepsPerSecond"]) == ("False", 0)
    job.until(lambda: job.events("Hung"), "the Event")
    printed = subprocess.check_output(plugin(cluster, "stacks", "job"), text=True)
    assert printed.startswith(f"Rank 1 ({second}):")
    assert "waiting in a collective" in printed

    (job.folder / "trouble").unlink()
    job.until(lambda: job.condition("Progressing")["status"] == "True", "the hang to end")
    job.edit(replicas=1)
    job.until(lambda: job.events("StartedOver"), "the warning that it began again")
    first, latest = job.status["history"]
    assert (latest["stepsLost"], first["hungSeconds"] >= 30) == (first["lastStep"], True)
    assert "suspects" not in job.status
    subprocess.run(plugin(cluster, "report", "job", "-o", tmp_path / "run.html"), check=True)
    assert "repeated steps" in (tmp_path / "run.html").read_text()
