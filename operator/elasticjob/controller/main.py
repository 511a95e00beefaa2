"""The `elasticjob-operator` command."""

import argparse
import asyncio
import logging
import re
import sys
from contextlib import AsyncExitStack
from pathlib import Path

from pydantic import ValidationError
from pythonjsonlogger.json import JsonFormatter

from elasticjob.api.job import API_VERSION
from elasticjob.controller import monitoring, watches
from elasticjob.controller.children.facts import ClusterFacts
from elasticjob.controller.kube.client import ApiError, Kube, NoCredentialsError
from elasticjob.controller.kube.leader_election import LeaderElection, NoElection
from elasticjob.controller.kube.throttle import JobThrottle, SharedThrottle
from elasticjob.controller.loop.reconciler import Reconciler
from elasticjob.controller.loop.registry import JobRegistry
from elasticjob.controller.settings import Settings

_NAME = "[a-z0-9][a-z0-9.-]*"


def main() -> None:
    """Runs the operator until a signal stops it."""
    options = _parser().parse_args()
    _set_up_logging(options.log_level, options.log_format)
    try:
        asyncio.run(_run(options))
    except NoCredentialsError as error:
        sys.exit(f"error: {error}")
    except ApiError as error:
        sys.exit(f"error: cannot use the API server: {error}")


async def _run(options: argparse.Namespace) -> None:
    async with AsyncExitStack() as stack:
        api = await Kube.connect(options.kubeconfig)
        stack.push_async_callback(api.close)
        # kopf looks for the resource only once, and would otherwise idle for ever.
        if await api.get(f"/apis/{API_VERSION}") is None:
            sys.exit("error: the ElasticJob CRD is not installed; install the chart, or apply crds/")

        election: LeaderElection | NoElection = NoElection()
        if options.lease:  # it has its own connections, so that a renewal never waits behind the jobs
            own, (namespace, name) = await Kube.connect(options.kubeconfig), options.lease
            election = LeaderElection(own, namespace, name, options.settings.timeouts.lease)
            stack.push_async_callback(own.close)
        shared, tunnelled = (
            SharedThrottle(options.settings.api_limit, lambda: election.leading),
            options.kubeconfig is not None,
        )
        settings, facts = options.settings, ClusterFacts(api, options.settings, options.namespace)
        jobs = JobRegistry(lambda job: Reconciler(job, api, JobThrottle(shared), settings, facts, tunnelled), facts)
        if options.health_port:
            try:
                await stack.enter_async_context(monitoring.serving(options.health_port, jobs, shared.is_leading))
            except OSError as error:
                sys.exit(f"error: cannot serve on --health-port {options.health_port}: {error}")
        logging.info("Watching ElasticJobs in %s.", ", ".join(options.namespace) or "all namespaces")
        async with asyncio.TaskGroup() as tasks:
            await watches.watch(api, jobs, settings, options.namespace, tasks.create_task(election.run(jobs.lead)))


def _set_up_logging(level: str, style: str) -> None:
    logging.basicConfig(level=level.upper(), format="%(asctime)s %(levelname)s %(message)s")
    logging.captureWarnings(True)
    if style == "json":
        names = {"levelname": "level", "name": "logger"}
        formatter = JsonFormatter(["levelname", "name", "message"], rename_fields=names, timestamp="time")
        logging.root.handlers[0].setFormatter(formatter)
    # kopf.objects has three lines for each event of a watch, which would bury the decisions even at debug level.
    for chatty in ("kopf.objects", *([] if level == "debug" else ["kopf.activities", "kopf._core"])):
        logging.getLogger(chatty).setLevel(logging.WARNING)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("elasticjob-operator", description="Runs the ElasticJobs of one cluster.")
    parser.add_argument(
        "--kubeconfig",
        type=Path,
        help="run outside the cluster, and reach each job's etcd by port forwarding "
        "(default: the pod's service account)",
    )
    parser.add_argument(
        "--namespace", type=_namespace, action="append", default=[], help="watch only this one; may be repeated"
    )
    parser.add_argument(
        "--lease", type=_lease, metavar="NAMESPACE/NAME", help="act only while holding this Lease (default: always)"
    )
    parser.add_argument("--settings", type=_settings, default=Settings(), metavar="JSON", help="as the chart sets them")
    parser.add_argument("--health-port", type=int, metavar="PORT", help="serve /healthz and /metrics on this port")
    parser.add_argument("--log-level", choices=["debug", "info", "warning"], default="info")
    parser.add_argument("--log-format", choices=["text", "json"], default="text")
    return parser


def _namespace(text: str) -> str:
    if not re.fullmatch(_NAME, text):
        raise argparse.ArgumentTypeError(f"{text!r} is not the name of one namespace")
    return text


def _lease(text: str) -> list[str]:
    if not re.fullmatch(f"{_NAME}/{_NAME}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAMESPACE/NAME")
    return text.split("/")


def _settings(text: str) -> Settings:
    try:
        return Settings.model_validate_json(text)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, e['loc']))} {e['msg']}".strip() for e in error.errors())
        raise argparse.ArgumentTypeError("; ".join(problems)) from error
