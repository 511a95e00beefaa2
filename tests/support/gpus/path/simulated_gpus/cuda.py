"""Makes `torch.cuda` answer for the simulated GPUs."""

import contextlib
import ctypes
import os
import time
import types

import torch

from simulated_gpus.counters import DEVICES, backend, counters

_PROPERTIES = types.SimpleNamespace(name="simulated", major=9, minor=0, total_memory=80 << 30, multi_processor_count=1)
_rng_states = {}  # they are only kept: random numbers come from the CPU's generator
_resize_on_host = torch.UntypedStorage.resize_


def index_of(device=None):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return backend.get_device() if index is None else index


def nothing(*_, **__):
    pass


class Event:
    wait = nothing

    def __init__(self, *_, **__):
        self.device, self._time = None, 0

    def record(self, stream=None):
        self.device, self._time = (stream or Stream()).device, time.monotonic()

    def query(self):
        return True

    def synchronize(self):
        counters.host_syncs += 1

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)


class Stream(torch.Stream):
    wait_event = wait_stream = nothing

    def __new__(cls, device=None, *_, **__):
        return super().__new__(cls, torch.device("cuda", index_of(device)))

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event


def _device_count():
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return len(visible.split(",")) if visible else DEVICES


def _initialize():
    torch.cuda._initialized = True


def _set_device(device):
    _initialize()
    _exchange_device(index_of(device))


def _exchange_device(index):
    if index < 0:
        return -1
    before = backend.get_device()
    backend.set_device(index)
    return before


def _synchronize(device=None):
    counters.host_syncs += 1
    counters.has_context[index_of(device)] = True


def _reset_peak(device=None):
    counters.peak[index_of(device)] = counters.allocated[index_of(device)]


def _resize_storage(storage, size):
    if storage.device.type != "cuda":
        return _resize_on_host(storage, size)
    backend.resize(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
    return storage


def _new_storage(kind, *arguments, **options):
    if torch.device(options.get("device") or "cpu").type != "cuda":
        return torch._C.StorageBase.__new__(kind, *arguments, **options)
    return torch.empty(arguments or 0, dtype=torch.uint8, device=options["device"]).untyped_storage()


def _patch(module, **replacements):
    """Gives each name a function of its own, because Dynamo tells torch's functions apart by identity."""

    def distinct(function):
        return function if isinstance(function, type) else lambda *args, **kwargs: function(*args, **kwargs)

    vars(module).update({name: distinct(function) for name, function in replacements.items()})


def install():
    _patch(
        torch.cuda,
        is_available=lambda: True,
        device_count=_device_count,
        _device_count_nvml=_device_count,
        get_device_properties=lambda *_: _PROPERTIES,
        is_bf16_supported=lambda *_, **__: True,
        _lazy_init=_initialize,
        _is_in_bad_fork=lambda: False,
        current_device=index_of,
        set_device=_set_device,
        _exchange_device=_exchange_device,
        _maybe_exchange_device=_exchange_device,
        synchronize=_synchronize,
        Event=Event,
        Stream=Stream,
        current_stream=Stream,
        default_stream=Stream,
        set_stream=nothing,
        stream=lambda _: contextlib.nullcontext(),
        is_current_stream_capturing=lambda: False,
        empty_cache=nothing,
        reset_peak_memory_stats=_reset_peak,
        memory_allocated=lambda device=None: counters.allocated[index_of(device)],
        max_memory_allocated=lambda device=None: counters.peak[index_of(device)],
    )
    for module in (torch.cuda, torch.cuda.random):
        _patch(
            module,
            get_rng_state=lambda device=None: _rng_states.get(index_of(device), torch.ones(16).byte()).clone(),
            set_rng_state=lambda state, device=None: _rng_states.update({index_of(device): state.clone()}),
            get_rng_state_all=lambda: list(map(torch.cuda.get_rng_state, range(DEVICES))),
            set_rng_state_all=nothing,
            manual_seed=nothing,
            manual_seed_all=nothing,
        )
    _patch(torch.accelerator, empty_cache=nothing)
    _patch(torch._C, _cuda_getDevice=backend.get_device, _cuda_setDevice=backend.set_device)
    _patch(torch._C, _cuda_clearCublasWorkspaces=nothing)
    torch.UntypedStorage.resize_, torch.UntypedStorage.__new__ = _resize_storage, _new_storage
