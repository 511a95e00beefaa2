"""Replaces torchrun's `launch_agent`. torchrun has parsed its flags, and the job's settings override some."""

import logging
import os
import resource
import signal
import ssl
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from torch.distributed.elastic import events, metrics
from torch.distributed.elastic.agent.server import WorkerSpec
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing import api as multiprocessing_api
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher import LaunchConfig

from elasticjob.agent import counting
from elasticjob.agent.agent import Agent
from elasticjob.agent.handler import Handler
from elasticjob.agent.interfaces import choose_gloos_interface
from elasticjob.agent.node_check import running as node_check
from elasticjob.agent.processes.warm import ForkServer
from elasticjob.agent.processes.workers import Workers
from elasticjob.agent.refusal import refuse
from elasticjob.agent.session import Endpoint
from elasticjob.protocol.environment import RUN_VARIABLE

_SIGNALS = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"
_OPEN_FILES = 1 << 17


def launch_agent(config: LaunchConfig, entrypoint: Any, args: list[Any]) -> dict[int, Any]:
    """Runs the agent until the job ends or the pod is stopped. It returns and raises as torchrun's own does."""
    _log_to_stderr()
    folder = Path(os.environ["ELASTICJOB_HOME"], "run")
    if (folder / "finished").exists():
        refuse("UnsupportedLauncher", "The command runs torchrun twice. A job is one training; use two jobs.")
    if getattr(entrypoint, "__name__", None) == "run_script_path":  # --run-path
        entrypoint, args = sys.executable, ["-u", *args]
    elif callable(entrypoint):
        refuse("UnsupportedLauncher", "The script launches a function. Run `torchrun train.py` instead.")
    config.nproc_per_node = counting.within_limit(config.nproc_per_node, sys.argv[1:], args)
    _apply_job_settings(config)
    counting.warn_of_idle_devices(config.nproc_per_node)
    _allow_more_files()
    choose_gloos_interface(os.environ["ELASTICJOB_POD_IP"])
    name = next((str(arg) for arg in args if not str(arg).startswith("-")), str(entrypoint))

    # A background command or nohup starts with these ignored, and forked workers would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)

    with ExitStack() as stack:
        handler = _handler(config)
        stack.callback(handler.shutdown)
        finish_check = node_check.begin(config.nproc_per_node, folder)
        # The fork server starts before the handler registers, so that only a ready member interrupts the others.
        warm = os.environ.get("ELASTICJOB_WARM_START") != "false"
        server = ForkServer([entrypoint, *map(str, args)], handler.scripts_imports()) if warm else None
        if server:
            stack.callback(server.close)
        handler.report_check(**finish_check()._asdict())  # before the script takes the GPUs
        agent = Agent(
            _worker_spec(config, entrypoint, args, handler),
            handler,
            Workers(folder, entrypoint, server),
            pod_grace=float(os.environ.get("ELASTICJOB_POD_GRACE", "inf")),
            logs_specs=config.logs_specs,
            start_method=config.start_method,
            log_line_prefix_template=config.log_line_prefix_template,
        )
        stack.enter_context(_signals(agent, handler, getattr(config, "signals_to_handle", _SIGNALS), folder))

        destination = getattr(config, "event_log_handler", "null")
        metrics.initialize_metrics(metrics.MetricsConfig(config.metrics_cfg))
        try:
            result = agent.run()
        except Exception as error:
            events.record(agent.get_event_failed(), destination)
            if isinstance(error, SignalException):
                sys.exit(128 + error.sigval)
            raise
        events.record(agent.get_event_succeeded(), destination)
        if result.is_failed():
            raise ChildFailedError(name, result.failures)
        (folder / "finished").touch()
        return dict(result.return_values)


def _apply_job_settings(config: LaunchConfig) -> None:
    """Lets the job's spec override torchrun's flags. --nnodes, --standalone and --rdzv-* are simply never read."""
    if procs := os.environ.get("ELASTICJOB_PROCS_PER_NODE"):
        config.nproc_per_node = int(procs)
    if config.nproc_per_node > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does
    if signals := getattr(config, "signals_to_handle", None):
        os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = signals


def _allow_more_files() -> None:
    """Raises the soft limit of open files, which is often 1,024. Each rank has a socket for every other one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def _handler(config: LaunchConfig) -> Handler:
    env = os.environ
    folder = Path(env["ELASTICJOB_TLS"])
    tls = ssl.create_default_context(cafile=folder / "ca.crt")
    tls.load_cert_chain(folder / "client.crt", folder / "client.key")
    name, _, port = env["ELASTICJOB_ETCD"].rpartition(":")
    # The IP address needs no DNS, and the name still works if the Service is recreated.
    endpoint = Endpoint([env["ELASTICJOB_ETCD_ADDRESS"], name], int(port), name, tls)
    return Handler(
        endpoint,
        run_id=env[RUN_VARIABLE],
        pod=env["ELASTICJOB_POD_NAME"],
        host=env["ELASTICJOB_POD_IP"],
        procs=config.nproc_per_node,
        role=config.role,
        heartbeat_timeout=int(env["ELASTICJOB_HEARTBEAT_TIMEOUT"]),
    )


def _worker_spec(config: LaunchConfig, entrypoint: Any, args: list[Any], handler: Handler) -> WorkerSpec:
    # By name, so that options which only some releases have are passed on where they exist.
    shared = {field.name: getattr(config, field.name) for field in fields(WorkerSpec) if hasattr(config, field.name)}
    # torch fills in ${local_rank} with string.Template, which would also turn each $$ into $.
    args = [arg.replace("$$", "$$$$") if isinstance(arg, str) else arg for arg in args]
    return WorkerSpec(
        local_world_size=config.nproc_per_node, entrypoint=entrypoint, args=tuple(args), rdzv_handler=handler, **shared
    )


@contextmanager
def _signals(agent: Agent, handler: Handler, names: str, folder: Path) -> Iterator[None]:
    """Routes the process's signals to the agent while the context is open, and makes each signal wake it."""
    # torchelastic installs this handler whenever it starts workers. The original raises at an arbitrary point.
    multiprocessing_api._terminate_process_handler = agent.on_signal  # type: ignore[assignment]
    before = {
        number: signal.signal(number, agent.on_signal)
        for number in (signal.Signals[n.strip()] for n in names.split(","))
    }
    before[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(handler.alarm.writer, warn_on_full_buffer=False)
    (folder / "agent.pid").write_text(f"{os.getpid()}\n")  # for bin/launch
    try:
        yield
    finally:
        (folder / "agent.pid").unlink()
        signal.set_wakeup_fd(-1)
        for number, previous in before.items():
            signal.signal(number, previous)


def _log_to_stderr() -> None:
    output = logging.StreamHandler()
    output.setFormatter(logging.Formatter("%(asctime)s elasticjob: %(message)s"))
    log = logging.getLogger("elasticjob")
    log.addHandler(output)
    log.setLevel(logging.INFO)
    log.propagate = False
