"""How NCCL is set up and aborted, against backends that block as torch's real ones do."""

import os
import pickle
import threading
import time
import types

import pytest
import torch
import torch.distributed as dist
from simulated_gpus import counters
from simulated_gpus import nccl as simulated

from elasticjob.protocol.environment import CHANNEL_VARIABLE
from elasticjob.training.errors import Interrupted
from elasticjob.training.frameworks import loading
from elasticjob.training.groups import messages, nccl
from elasticjob.training.groups.scope import Phase
from elasticjob.training.model_state import unpickling
from tests.support.ranks import formed_alone, on_ranks

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize(("version", "nonblocking"), [((2, 25, 1), "1"), ((2, 26, 2), None), ((2, 27, 3), "1")])
def test_it_is_set_up_for_a_safe_abort_but_the_users_own_settings_win(monkeypatch, version, nonblocking):
    monkeypatch.setattr(os, "environ", {"NCCL_NVLS_ENABLE": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"})
    monkeypatch.setattr(torch.cuda.nccl, "version", lambda: version)
    nccl.configure()
    names = ("NCCL_NVLS_ENABLE", "TORCH_NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_USE_COMM_NONBLOCKING")
    assert list(map(os.environ.get, names)) == ["1", "0", nonblocking]


def test_communicators_whose_aborts_wait_for_each_other_are_all_aborted():
    with formed_alone(GPU) as group:
        dist.new_group([0])
        backends, together = nccl.backends(), threading.Barrier(2)
        for backend in backends:
            backend.abort = lambda backend=backend: (together.wait(30), backend.aborted.set())
        group.abort()
        assert [backend.aborted.is_set() for backend in backends] == [True, True]


def test_the_next_round_forms_while_an_abort_still_waits_for_a_communicator_to_start(monkeypatch):
    has_started = threading.Event()
    with monkeypatch.context() as patches, formed_alone(GPU):
        (stuck,) = nccl.backends()
        stuck.abort = has_started.wait
        patches.setattr(dist.ProcessGroup, "shutdown", lambda _: pytest.fail("this would wait for the start too"))
    with formed_alone(GPU):
        assert nccl.backends() != [stuck]
    has_started.set()


def test_a_backend_is_found_inside_a_wrapper_and_under_any_name():
    with formed_alone(GPU) as group:
        renamed = type("Another", (simulated.ProcessGroupNCCL,), {})()
        simulated._backends[dist.group.WORLD] = types.SimpleNamespace(wrapped_pg=renamed)
        assert nccl.collectives_started() > 0
        group.abort()
        assert renamed.aborted.is_set()


def test_a_backend_that_cannot_be_aborted_or_watched_is_named(monkeypatch, caplog):
    for name in ("abort", "get_error"):
        monkeypatch.delattr(simulated.ProcessGroupNCCL, name)
    with formed_alone(GPU):
        assert "ProcessGroupNCCL can't be aborted" in caplog.text
        assert "ProcessGroupNCCL reports no errors" in caplog.text


def test_a_timeout_ends_the_round():
    with formed_alone(GPU) as group:
        nccl.backends()[0].error = simulated.ErrorType.TIMEOUT
        assert group.scope.wait(Phase.ABORTED, timeout=30)
        assert "TIMEOUT" in group.nccl_error


def wait_in_gloo_for_ever(group):
    """The group's abort is made to miss the sockets, as it may miss a transfer that is under way."""
    group.gpu = torch.device("cuda", 3)
    torch.cuda.set_device(group.gpu)
    store, seen = group.store("test"), []
    group._sockets.shut_down = lambda _: None

    def gather():
        seen.append(torch.cuda.current_device())
        threading.Timer(0, group.abort).start()
        messages.gather(None)

    if group.rank == 0:
        with pytest.raises(Interrupted):
            group.use(gather)
        store.set("free", "yes")
    while not store.check(["free"]):
        time.sleep(0.05)
    group.scope.enter(Phase.STOPPING)
    return seen


def test_a_wait_that_sticks_in_gloo_is_abandoned_and_the_script_has_its_device():
    assert on_ranks(2, wait_in_gloo_for_ever) == [[3], []]


def unpickle_on_gpu_5(_, data):
    torch.cuda.set_device(5)
    found = unpickling.loads(data)
    return str(found["sum"].device), found["sum"].item(), str(found["count"].device), counters.contexts()


def test_another_ranks_tensors_open_no_context_on_that_ranks_gpu():
    data = pickle.dumps({"sum": torch.tensor(2.0, device=GPU), "count": torch.tensor(1)})
    assert on_ranks(1, unpickle_on_gpu_5, data) == [("cuda:5", 2.0, "cpu", [5])]


def load(_, is_sharded, folder):
    """Returns whether a framework's loading has started NCCL, and NCCL's variables once its training begins."""
    dist.destroy_process_group()
    os.environ.clear()
    os.environ.update(RANK="0", GROUP_RANK="0", LOCAL_RANK="0", GROUP_WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
    os.environ.update({CHANNEL_VARIABLE: f"{folder}/channel", "GLOO_SOCKET_IFNAME": "lo"})
    loading.configure("SameRun", 0, 1, 0, print)
    dist.init_process_group("nccl")
    dist.barrier(device_ids=[0])
    has_started = counters.counters.collectives > 0
    loading.begin_training(is_sharded)
    return has_started, [name for name in os.environ if "NCCL" in name]


@pytest.mark.parametrize("is_sharded", [False, True])
def test_only_a_job_that_resizes_in_place_loses_nccls_stock_settings(tmp_path, is_sharded):
    ((has_started, names),) = on_ranks(1, load, is_sharded, tmp_path)
    assert (has_started, bool(names)) == (False, not is_sharded)
