"""Flips a bit of one weight after Adam's fifth step, in the job's first pod."""

import os

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook


@register_optimizer_step_post_hook
def flip(optimizer, *_):
    weight, state = next(iter(optimizer.state.items()))
    if state["step"] == 5 and os.environ.get("HOSTNAME", "").endswith("worker-0"):
        weight.data.view(torch.int32).view(-1)[1] ^= 1 << 12
