"""Spoils the numbers of the script that imports it, which must use Adam.

SPOILED  a JSON list of faults, each as [kind, a pod's number, step, element, bit]. After that step, "flip" flips that
         bit of one weight, and "nan" or "inf" makes that pod give such a gradient for it from then on. "scale" makes
         the pod double that whole tensor's gradient after its reduction, from then on
SPIKES   a seed, which makes about every eighth loss 10,000 times as large
"""

import json
import os
import random
import sys

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

backward, adam, doubled = torch.Tensor.backward, sys.modules[torch.optim.Adam.__module__].adam, []


@register_optimizer_step_post_hook
def spoil(optimizer, *_):
    weights = [weight for weight in optimizer.state if weight.numel() > 1]
    for kind, pod, step, element, bit in json.loads(os.environ.get("SPOILED", "[]")):
        weight = weights[element % len(weights)]
        if optimizer.state[weight]["step"] == step and os.environ.get("HOSTNAME", "").endswith(f"worker-{pod}"):
            place = torch.tensor(element % weight.numel(), device=weight.device)
            if kind == "flip":
                weight.data.view(torch.int32).view(-1)[place] ^= 1 << bit
            elif kind == "scale":
                doubled.append(weight)
            else:
                weight.register_hook(filling(place, float(kind)))


def filling(place, value):
    return lambda gradient: gradient.flatten().index_fill(0, place, value).view_as(gradient)


def backward_with_spikes(loss, *arguments, **keywords):
    """The draw depends only on the loss, so that a pass that is repeated gives the same."""
    is_spike = random.Random(f"{os.environ['SPIKES']} {loss.item()}").random() < 1 / 8
    return backward(loss * 1e4 if is_spike else loss, *arguments, **keywords)


def adam_with_doubled(weights, gradients, *arguments, **keywords):
    wrong = [own * (1 + any(weight is odd for odd in doubled)) for weight, own in zip(weights, gradients, strict=True)]
    return adam(weights, wrong, *arguments, **keywords)


if "scale" in os.environ.get("SPOILED", ""):
    sys.modules[torch.optim.Adam.__module__].adam = adam_with_doubled
if "SPIKES" in os.environ:
    torch.Tensor.backward = backward_with_spikes
