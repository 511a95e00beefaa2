"""The fork server: a process that imports torch once, and from which workers are forked so that they start quickly.

It is started with the worker's own command line, and blocks inside `sitecustomize`, before the interpreter runs the
script. A forked child simply returns from there. So `__main__`, `sys.path`, tracebacks, exit codes and atexit are the
interpreter's own, and need no emulation.
"""

import gc
import json
import os
import socket
import sys
import time
from contextlib import closing
from importlib import import_module
from typing import Any

from elasticjob.agent.in_worker import generators, imports
from elasticjob.protocol.environment import FORK_SERVER_VARIABLE

MAX_MESSAGE = 1 << 20

# DDP and the optimizers import the last one lazily, and it takes as long as torch itself.
_PRELOADED = ("torch", "torch.distributed", "torch.nn.parallel", "torch.utils.data", "torch._dynamo")
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


def serve() -> None:
    """Preloads the imports, then forks a worker for each request. It returns only in those workers."""
    try:
        with socket.socket(fileno=int(os.environ.pop(FORK_SERVER_VARIABLE))) as agent:
            _warm_up(agent)
            request, files = _fork_on_request(agent)
        _become_worker(request, files)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)


def _warm_up(agent: socket.socket) -> None:
    environment, ahead = dict(os.environ), imports.Imports.decode(agent.recv(MAX_MESSAGE))
    os.environ[_NVML_CHECK] = "1"  # so that a module which asks whether there is a GPU does not start CUDA
    gc.disable()  # collections find nothing here, and take a fifth of the time
    with generators.noting_unseeded():
        for name in _PRELOADED:
            import_module(name)
        os.environ.update(environment | {_NVML_CHECK: "1"})
        obstacle, unsafe = _obstacle(), dict[str, str]()
        if ahead.modules and not obstacle:
            with closing(generators.SecondImport(lambda: imports.import_ahead(ahead))) as second:
                if not ((unsafe := imports.import_ahead(ahead)) or second.find_varying()):
                    obstacle = "it is not known which of the packages' random generators have fixed seeds"
    if _NVML_CHECK not in ahead.variables:  # Lightning sets it as it is imported
        os.environ.pop(_NVML_CHECK)
        os.environ.update({name: value for name, value in environment.items() if name == _NVML_CHECK})
    gc.freeze()  # or each worker's first collection would copy every page
    gc.enable()
    modules = sorted({name.partition(".")[0] for name in sys.modules})
    agent.send(json.dumps({"obstacle": obstacle or _obstacle(), "unsafe": unsafe, "modules": modules}).encode())


def _obstacle() -> str | None:
    """Returns why this process is not safe to fork, or None if it is."""
    if (pid := os.fork()) == 0:  # this also detects CUDA that was initialized through the driver alone
        os._exit(int(sys.modules["torch"].cuda._is_in_bad_fork()))
    started = "CUDA" if os.waitpid(pid, 0)[1] else imports.started_by_imports()
    return started and f"importing torch started {started}"


def _fork_on_request(agent: socket.socket) -> tuple[dict[str, Any], list[int]]:
    """Serves requests. In each new worker, it returns that worker's request and log files."""
    while True:
        message, files, _, _ = socket.recv_fds(agent, MAX_MESSAGE, 2)
        if not message:
            os._exit(0)
        # Fork twice, so that the worker is orphaned and the agent adopts it as its own child.
        pid_reader, pid_writer = os.pipe()
        if (middle := os.fork()) == 0:
            middle = os.getpid()
            if os.fork():
                os._exit(0)
            os.setsid()
            while os.getppid() == middle:
                time.sleep(0.001)
            os.write(pid_writer, str(os.getpid()).encode())
            for end in (pid_reader, pid_writer):
                os.close(end)
            return json.loads(message), files
        os.close(pid_writer)
        os.waitpid(middle, 0)
        agent.send(os.read(pid_reader, 32) or b"0")
        for file in (pid_reader, *files):
            os.close(file)


def _become_worker(request: dict[str, Any], files: list[int]) -> None:
    """Gives a fork the variables, arguments, log files and random seeds that an executed worker would have."""
    for target, file in enumerate(files, start=1):
        os.dup2(file, target)
        os.close(file)
    os.environ.update(request["env"])
    sys.argv[1:] = request["arguments"]  # they may hold the local rank
    imports.correct_ranks()
    generators.reseed()
    if processes := sys.modules.get("multiprocessing.process"):
        processes.current_process().authkey = os.urandom(32)
