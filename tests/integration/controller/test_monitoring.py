"""Liveness, the debug log, and the metrics as a real Prometheus sees them."""

import asyncio
import json
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import aiohttp
import urllib3
import yaml

from elasticjob.controller import monitoring
from elasticjob.controller.children.facts import ClusterFacts
from elasticjob.controller.kube.client import Kube, path
from elasticjob.controller.kube.throttle import JobThrottle, SharedThrottle
from elasticjob.controller.launchers.etcd_link import EtcdLink
from elasticjob.controller.loop import reconciler
from elasticjob.controller.loop.registry import JobRegistry
from elasticjob.controller.settings import Settings
from tests.support import operators, servers
from tests.support.api import ROOT, Job, manifest

FILES = ROOT / "charts/elasticjob/files"


def test_liveness_fails_while_a_pass_is_stuck(api, namespace, monkeypatch):
    job, port = Job(api, namespace, manifest()), servers.free_port()
    monkeypatch.setattr(reconciler, "STUCK_SECONDS", 0.5)
    monkeypatch.setattr(EtcdLink, "view", lambda *_: asyncio.Future())

    async def scenario():
        kube, shared = await Kube.connect(Path(api.kubeconfig)), SharedThrottle(Settings().api_limit, lambda: True)
        facts = ClusterFacts(kube, Settings())
        jobs = JobRegistry(
            lambda job: reconciler.Reconciler(job, kube, JobThrottle(shared), Settings(), facts, tunnelled=True),
            facts,
        )
        async with monitoring.serving(port, jobs, shared.is_leading), aiohttp.ClientSession() as http:

            async def answer(status):
                while (response := await http.get(f"http://127.0.0.1:{port}/healthz")).status != status:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
                return await response.text()

            leading = asyncio.create_task(jobs.lead())
            jobs.job_event(api.get(job.path), "ADDED")
            assert await answer(500) == f"reconciling is stuck: {namespace}/job\n"
            jobs.job_event(api.get(job.path), "DELETED")
            assert await answer(200) == "ok\n"
            leading.cancel()
        await kube.close()

    asyncio.run(asyncio.wait_for(scenario(), 30))


def test_each_alert_fires_when_it_should_and_only_then():
    result = subprocess.run(["promtool", "test", "rules", Path(__file__).with_name("alerts.yaml")], capture_output=True)
    assert result.returncode == 0, (result.stdout + result.stderr).decode()


def test_the_dashboard_and_the_alerts_find_their_series_which_go_with_the_job(api, namespace, tmp_path):
    job, port = Job(api, namespace, manifest(suspend=True)), servers.free_port()
    first = {"round": 1, "nodes": 3, "cause": "Started", "verdict": "NodeEvicted"}
    first |= {"startTime": "2020-01-01T00:00:00Z", "endTime": "2020-01-01T00:01:00Z"}
    second = {"round": 2, "nodes": 2, "cause": "NodeEvicted", "verdict": "Suspended", "gapSeconds": 2}
    second |= {"startTime": "2020-01-01T00:01:02Z", "endTime": "2020-01-01T00:02:00Z"}
    past = {"round": 2, "evictions": 1, "history": [first, second], "progress": {"step": 7, "time": second["endTime"]}}
    api.patch(f"{job.path}/status", {"status": past})

    def query(expression):
        with suppress(urllib3.exceptions.HTTPError):
            answer = urllib3.request(
                "GET", f"http://127.0.0.1:{port}/api/v1/query", fields={"query": expression}, retries=False
            )
            assert answer.status in (200, 503), answer.data
            return [float(row["value"][1]) for row in answer.json()["data"]["result"]] if answer.status == 200 else None

    panels = json.loads((FILES / "dashboard.json").read_text())["panels"]
    expressions = [target["expr"] for panel in panels for target in panel["targets"]]
    expressions += re.findall(r"elasticjob_\w+", (FILES / "alerts.yaml").read_text())
    variables = {"$namespace": namespace, "$elasticjob": ".*", "$__rate_interval": "1m"}
    config = tmp_path / "prometheus.yaml"
    command = ["prometheus", f"--config.file={config}", f"--web.listen-address=127.0.0.1:{port}"]
    with operators.running(api.kubeconfig, tmp_path, f"--namespace={namespace}") as operator:
        scrape = {"job_name": "operator", "static_configs": [{"targets": [f"127.0.0.1:{operator.port}"]}]}
        config.write_text(yaml.safe_dump({"global": {"scrape_interval": "200ms"}, "scrape_configs": [scrape]}))
        with servers.running(command, tmp_path / "prometheus.log", cwd=tmp_path):
            for expression in expressions:
                filled = re.sub(r"\$\w+", lambda name: variables[name[0]], expression)
                operator.until(lambda filled=filled: query(filled), filled)
            names = ("rounds_total", "evictions_total", "steps", "stall_seconds", "goodput_ratio")
            assert [query(f"elasticjob_job_{name}") for name in names] == [[2], [1], [7], [12], [0.9]]
            text = operator.get("/metrics").data
            assert subprocess.run(["promtool", "check", "metrics"], input=text).returncode == 0

            job.delete()
            operator.until(lambda: query('{elasticjob="job"}') == [], "its series to go")


def test_the_debug_log_shows_what_woke_a_job_which_rule_acted_and_what_was_done(api, namespace, tmp_path):
    with operators.running(api.kubeconfig, tmp_path, f"--namespace={namespace}", "--log-level=debug") as operator:
        job = Job(api, namespace, manifest())
        victim = min(job.until_it_has_pods(3))
        api.send("DELETE", path("pods", namespace, victim))
        replacement = f"job-{job.uid[:6]}-worker-3"
        story = [
            f"woken: [^\\n]*pods/{victim} (changed|is gone)",
            f"rule eviction.drop_lost: [^\\n]*{victim}: removed",
            f"rule sizing.grow: [^\\n]*{replacement}",
            "wrote the status",
            rf"did Create\(pods/{replacement}\)",
        ]
        pattern = ".*".join(f"{namespace}/job: {line}" for line in story)
        assert operator.until(lambda: re.search(pattern, operator.log.read_text(), re.DOTALL), "the whole decision")
