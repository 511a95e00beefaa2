"""A worker that is forked with its packages imported draws random numbers as one that imports them itself would."""

import json
import os
import socket
import subprocess
import sys

import pytest

from elasticjob.agent.in_worker.imports import Imports
from elasticjob.protocol.environment import FORK_SERVER_VARIABLE

PACKAGE = """
import copy, os, random, time, numpy, torch

def of_torch(seed):
    generator = torch.Generator()
    generator.seed() if seed is None else generator.manual_seed(seed)
    holder = {"generator": generator}  # which the collector does not track
    return lambda: torch.rand(1, dtype=torch.float64, **holder).item()

def each_kind(seed):
    sequence = numpy.random.SeedSequence(seed)
    return [
        random.Random(seed).random,
        copy.deepcopy(random.Random(seed)).random,
        numpy.random.default_rng(seed).random,
        numpy.random.RandomState(seed).rand,
        lambda: numpy.random.default_rng(sequence.spawn(1)[0]).random(),
        of_torch(seed),
    ]

FIXED = each_kind(7)
VARYING = [*each_kind(None), *each_kind(os.getpid()), random.Random(time.time()).random]
"""
# As in sitecustomize, `serve` returns only in a worker.
SCRIPT = """
import json, os, sys
from elasticjob.agent.in_worker import fork_server
fork_server._PRELOADED = ("torch",)
fork_server.serve()
package = sys.modules["package"]
print(json.dumps([[draw() for draw in draws] for draws in (package.FIXED, package.VARYING)]), flush=True)
os._exit(0)
"""


@pytest.fixture
def fork_server(tmp_path):
    """Starts one that imports a package with this source. It gives the server's socket and its first message."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    env = os.environ | {FORK_SERVER_VARIABLE: str(theirs.fileno())}

    def start(source):
        (tmp_path / "package.py").write_text(source)
        ours.send(Imports(["package", "numpy.random"], {}).encode())
        return ours, json.loads(ours.recv(1 << 20))

    with subprocess.Popen([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=env, pass_fds=[theirs.fileno()]), ours:
        theirs.close()
        yield start


def draws_of_a_fork(server):
    reader, writer = os.pipe()
    socket.send_fds(server, [json.dumps({"env": {}, "arguments": []}).encode()], [writer])
    os.close(writer)
    assert int(server.recv(32))
    with os.fdopen(reader) as output:
        return json.load(output)


def test_a_packages_generators_are_seeded_anew_in_each_worker_unless_their_seeds_are_fixed(fork_server):
    server, hello = fork_server(PACKAGE)
    assert (hello["obstacle"], hello["unsafe"]) == (None, {})
    (fixed, varying), (fixed_again, varying_again) = draws_of_a_fork(server), draws_of_a_fork(server)
    exec(PACKAGE, cold := {})
    assert fixed == fixed_again == [draw() for draw in cold["FIXED"]]
    assert [place for place, number in enumerate(varying) if number == varying_again[place]] == []


@pytest.mark.parametrize("source", ["from random import seed; seed(0)", "import numpy; numpy.random.seed(seed=0)"])
def test_a_package_that_seeds_a_global_generator_is_not_imported_ahead(fork_server, source):
    assert fork_server(source)[1]["unsafe"] == {"package": "sets a seed"}
