"""What a step and a round cost on a GPU: memory, host syncs and compilations."""

import gc
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from simulated_gpus import cuda as simulated
from simulated_gpus.counters import contexts, counters
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from elasticjob.agent.in_worker import shared
from elasticjob.agent.in_worker.meter import Meter
from elasticjob.training import connection
from elasticjob.training.commits import Commits, Listener
from elasticjob.training.compat.ddp import release
from elasticjob.training.finite import FiniteGradients
from elasticjob.training.frameworks.checks.checks import Checks
from elasticjob.training.frameworks.script_state.state import ScriptState
from elasticjob.training.frameworks.virtual import rng
from elasticjob.training.frameworks.virtual.passes import for_round
from elasticjob.training.frameworks.virtual.ranks import VirtualRanks
from elasticjob.training.groups.exchange import Exchange, Stop
from elasticjob.training.groups.wrappers import Renewable
from elasticjob.training.model_state.replica import Replica
from elasticjob.training.shards.manager import ShardManager
from elasticjob.training.steps import StepTracker
from elasticjob.training.sync.comparison import Comparison
from tests.support.ranks import formed_alone, on_ranks

GPU, MEBIBYTE = torch.device("cuda", 0), 1 << 20


@pytest.fixture(autouse=True)
def _as_under_torchrun(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")


def cost_of_a_step(group, full_size, buffer_bytes=0, batches=1, rows=8, from_the_first=False):
    """Returns the peak memory and the host syncs of a step on one rank. With no full size, it is stock DDP's."""
    gc.collect()
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(16))).to(GPU)
    model.register_buffer("qweight", torch.zeros(buffer_bytes, dtype=torch.uint8, device=GPU))
    for layer in model:
        layer.register_buffer("scale", torch.ones(4, device=GPU))
    with (renewable := Renewable()).recording():
        ddp = DistributedDataParallel(model, broadcast_buffers=False)
    release(ddp)
    adam, x, replica = torch.optim.AdamW(model.parameters(), fused=True), torch.ones(rows, 128, device=GPU), Replica()
    replica.put("model", model)
    replica.put("optimizer", adam)
    replica.step = 4  # the next few have no check that runs only now and then
    replica.begin(1)
    state, steps = ScriptState([model], [model], [adam]), StepTracker(replica, group, FiniteGradients(replica))
    (ranks := VirtualRanks(full_size or 1, 0)).follow([model], state.values)
    ranks.begin_round([rng.read()] * (full_size or 1))
    checks = Checks(model, ddp, state, replica, ranks, is_sharded=False)
    checks.begin_round(1)
    passes = for_round(renewable, ranks, state.attributes, [])

    def one_pass(_, virtual=None):
        with checks.one_pass(virtual):
            ddp(x).sum().backward()

    def step():
        for batch in range(1, batches + 1):
            with nullcontext() if batch == batches else ddp.no_sync():
                passes.make([None] * full_size, one_pass) if passes else one_pass(0)
            checks.after_passes(one_pass, ends_step=batch == batches)
        if passes:
            passes.end_step()
        adam.step()
        adam.zero_grad()
        commits.commit()

    def stock_step():
        ddp(x).sum().backward()
        adam.step()
        adam.zero_grad()

    def measure(function):
        torch.cuda.reset_peak_memory_stats()
        function()
        function()  # in which DDP rebuilds its buckets
        if not from_the_first:
            torch.cuda.reset_peak_memory_stats()
        before = counters.host_syncs
        function()
        return torch.cuda.max_memory_allocated(), counters.host_syncs - before

    if not full_size:
        return measure(stock_step)
    listener = Listener(after_commit=lambda: None, report_state=lambda: None, exchange=Exchange(lambda: Stop.NO))
    commits = Commits(replica, steps, ShardManager(replica, None), None, Comparison(replica, False, dict), listener)
    return commits.train(lambda: measure(step))


def test_a_step_at_the_full_size_adds_one_host_sync_and_no_memory():
    with formed_alone(GPU) as group:
        (stock_peak, stock_syncs), (peak, syncs) = (cost_of_a_step(group, size) for size in (0, 1))
    assert syncs - stock_syncs == 1
    assert peak - stock_peak < MEBIBYTE / 64


def peak_of_steps(full_size):
    """Returns the peak memory of a round's first three steps, whose activations outweigh the gradients."""
    with formed_alone(GPU) as group:
        return cost_of_a_step(group, full_size, rows=512, from_the_first=True)[0]


def test_below_the_full_size_a_step_needs_no_more_memory_than_at_it():
    assert peak_of_steps(3) - peak_of_steps(0) < MEBIBYTE / 64  # the gradients have 1 MiB


def test_below_the_full_size_the_syncs_do_not_grow_with_the_model():
    with formed_alone(GPU) as group:
        syncs = [cost_of_a_step(group, 2, batches=batches)[1] for batches in (1, 4)]
    assert syncs == [4, 10]  # the vote, the check of weights and gradients, and each pass's summary of the buffers


@pytest.mark.parametrize("full_size", [1, 2])
def test_weights_that_are_kept_in_buffers_are_not_copied(full_size):
    with formed_alone(GPU) as group:
        without, with_weights = (cost_of_a_step(group, full_size, size)[0] for size in (0, 8 * MEBIBYTE))
    assert with_weights - without < 8.5 * MEBIBYTE


def sharded_model(backend):
    mesh = init_device_mesh("cuda", (1, 1), mesh_dim_names=("dp", "tp"))
    model = nn.Sequential(*(Block() for _ in range(2))).to(GPU)
    for block in model:
        if backend:
            parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
            block.compile(backend=backend)
        fully_shard(block, mesh=mesh["dp"])
    return fully_shard(model, mesh=mesh["dp"])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return self.down(self.up(x).tanh())


def test_tensor_parallelism_runs_compiled_in_every_round_and_no_round_keeps_memory():
    runs, left = [], []

    def counting(graph, _):
        return lambda *inputs: runs.append(len(left)) or graph(*inputs)

    with torch._dynamo.config.patch(recompile_limit=4):
        for _ in range(4):
            with formed_alone(GPU):
                sharded_model(counting)(torch.ones(4, 64, device=GPU)).sum().backward()
            gc.collect()
            left.append(torch.cuda.memory_allocated())
    assert runs == [0, 0, 1, 1, 2, 2, 3, 3]
    assert left[1:] == [left[1]] * 3


def test_the_time_that_fsdp_waits_for_its_weights_counts_as_waiting(monkeypatch):
    """So the rank that does not wait is the slow one."""
    monkeypatch.setattr(simulated.Stream, "wait_event", lambda *_: time.sleep(0.01))
    numbers = memoryview(bytearray(shared.SIZE)).cast("d")
    (meter := Meter(numbers, list)).watch_fsdp(None)
    with formed_alone(GPU):
        torch.cuda.current_stream().wait_event(torch.cuda.Event())  # as a script's own prefetcher does
        assert not meter._waits_on_gpu
        mesh = init_device_mesh("cuda", (1,))
        fully_shard(Block().to(GPU), mesh=mesh)(torch.ones(4, 64, device=GPU)).sum().backward()
    optimizer = torch.optim.SGD([torch.ones(1)])
    meter._before_step(optimizer)
    meter._after_step(optimizer)
    assert numbers[shared.place_of(0) + 2] >= 0.01  # the step's seconds in collectives


def send_from_gpu_2(_):
    """Returns what arrives of some awkward tensors, which a new thread sends, and this process's contexts."""
    connection._PINNED_BYTES = 40
    whole = torch.arange(60.0, device="cuda:2").view(6, 10)
    tensors, targets = [whole, whole[1:4, 2:5], whole[:0], whole[0, 0]], []
    with connection.listen("127.0.0.1") as server, ThreadPoolExecutor(1) as thread:
        sender = connection.Connection(socket.create_connection(server.getsockname()), 30)
        receiver = connection.Connection(server.accept()[0], 30)
        for tensor in tensors:
            thread.submit(sender.send_tensor, tensor).result()
            receiver.receive_tensor(target := torch.empty(tensor.shape), tensor.dtype)
            targets.append(torch.equal(target, tensor.cpu()))
    return targets, contexts()


def test_shards_leave_the_gpu_in_parts_and_open_no_other_context():
    assert on_ranks(1, send_from_gpu_2) == [([True] * 4, [2])]
