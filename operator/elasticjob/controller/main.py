"""The `elasticjob-operator` command."""

import argparse
import asyncio
import logging
import sys
from pathlib import Path

from pydantic import ValidationError

from elasticjob.api.job import API_VERSION
from elasticjob.controller import wiring
from elasticjob.controller.kube import ApiError, Kube, NoCredentialsError
from elasticjob.controller.settings import Settings


def main() -> None:
    options = _parser().parse_args()
    logging.basicConfig(level=options.log_level.upper(), format="%(asctime)s %(levelname)s %(message)s")
    if options.log_level != "debug":
        for chatty in ("kopf.objects", "kopf.activities", "kopf._core", "aiohttp.access"):
            logging.getLogger(chatty).setLevel(logging.WARNING)
    try:
        asyncio.run(_run(options))
    except NoCredentialsError as error:
        sys.exit(f"error: {error}")
    except ApiError as error:
        sys.exit(f"error: cannot use the API server: {error}")


async def _run(options: argparse.Namespace) -> None:
    api = await Kube.connect(options.kubeconfig)
    try:
        # kopf looks for the resource only once, and would otherwise idle for ever.
        if await api.get(f"/apis/{API_VERSION}") is None:
            sys.exit("error: the ElasticJob CRD is not installed; install the chart, or apply crds/")
        logging.info("Watching ElasticJobs in all namespaces.")
        await wiring.run(api, options.settings, options.kubeconfig is not None, options.health_port)
    finally:
        await api.close()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("elasticjob-operator", description="Runs the ElasticJobs of one cluster.")
    parser.add_argument(
        "--kubeconfig",
        type=Path,
        help="run outside the cluster, and reach each job's etcd by port forwarding "
        "(default: the pod's service account)",
    )
    parser.add_argument("--settings", type=_settings, default=Settings(), metavar="JSON", help="as the chart sets them")
    parser.add_argument("--health-port", type=int, metavar="PORT", help="serve /healthz on this port")
    parser.add_argument("--log-level", choices=["debug", "info", "warning"], default="info")
    return parser


def _settings(text: str) -> Settings:
    try:
        return Settings.model_validate_json(text)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, e['loc']))} {e['msg']}".strip() for e in error.errors())
        raise argparse.ArgumentTypeError("; ".join(problems)) from error
