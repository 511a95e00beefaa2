"""Asks NVIDIA's driver whether a GPU needs to be recovered. It uses ctypes, since an image may lack pynvml."""

import ctypes
from contextlib import suppress

LIBRARY = "libnvidia-ml.so.1"

_RECOVERY_ACTION = 230  # NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, from driver 570 on
_ACTIONS = {1: "a reset", 2: "a reboot of its machine", 3: "its peer-to-peer traffic drained", 4: "a drain and a reset"}


class _FieldValue(ctypes.Structure):
    """NVML's `nvmlFieldValue_t`."""

    _fields_ = (
        *(("field", ctypes.c_uint), ("scope", ctypes.c_uint)),
        *(("timestamp", ctypes.c_longlong), ("latency", ctypes.c_longlong)),
        *(("kind", ctypes.c_uint), ("error", ctypes.c_uint), ("value", ctypes.c_uint * 2)),
    )


def recovery_action(uuid: str) -> str | None:
    """Returns what the GPU with that UUID needs, or None if it needs nothing or NVML can't say."""
    device, field = ctypes.c_void_p(), _FieldValue(_RECOVERY_ACTION)
    with suppress(OSError, AttributeError):
        library = ctypes.CDLL(LIBRARY)
        has_failed = (
            library.nvmlInit_v2()
            or library.nvmlDeviceGetHandleByUUID(uuid.encode(), ctypes.byref(device))
            or library.nvmlDeviceGetFieldValues(device, 1, ctypes.byref(field))
        )
        return None if has_failed or field.error else _ACTIONS.get(field.value[0])
    return None
