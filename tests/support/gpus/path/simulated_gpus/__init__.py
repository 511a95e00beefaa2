"""Eight simulated GPUs and NCCL, for a CPU build of torch. `SIMULATED_GPUS` names the built `backend.cpp`.

They have no streams and no random generator of their own, and all of their work is done when a call returns.
"""
