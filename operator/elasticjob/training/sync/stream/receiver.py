"""A newcomer's end of the streams from the holders."""

import inspect
import logging
import math
import socket
import threading
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from elasticjob.training.connection import Connection, listen
from elasticjob.training.model_state import trees
from elasticjob.training.model_state.replica import Replica
from elasticjob.training.model_state.slots import Slot
from elasticjob.training.sync import matching
from elasticjob.training.sync.stream import wire

log = logging.getLogger(__name__)

_ACCEPT_TIMEOUT = 10


class Receiver:
    """Applies each holder's updates to the replica, from a thread for each. That leaves the replica dirty."""

    def __init__(self, replica: Replica, address: str) -> None:
        self._replica, self._parameters = replica, matching.candidates(replica)
        self._devices = trees.devices(self._parameters)
        self._listener = listen(address)
        self.invitation = address, self._listener.getsockname()[1]
        self._ends: list[Connection] = []
        self._threads: list[threading.Thread] = []
        self._whole_stripes = threading.Semaphore(0)
        self._applying, self._is_open = threading.Lock(), True

    def catch_up(self, senders: int) -> None:
        """Waits until each sender has sent its whole stripe or given up. Their updates continue afterwards."""
        with self._listener:
            self._listener.settimeout(_ACCEPT_TIMEOUT)
            while len(self._ends) < senders:
                self._accept()
        for _ in range(senders):
            self._whole_stripes.acquire()

    def finish(self) -> None:
        """Waits until the holders have ended their streams, and all of those have been applied."""
        for thread in self._threads:
            thread.join()

    def close(self) -> None:
        """Ends the streams at once. The replica is not touched after this has returned."""
        with self._applying:
            self._is_open = False
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        for end in self._ends:
            end.shut_down()
        self._listener.close()

    def _accept(self) -> None:
        end = Connection(self._listener.accept()[0], _ACCEPT_TIMEOUT)
        try:
            end.authenticate_client(self.invitation)
        except OSError:
            end.close()
            return
        end.patience = math.inf  # a step may take any time
        self._ends.append(end)
        self._threads.append(threading.Thread(target=self._follow, args=[end], name="elasticjob-stream", daemon=True))
        self._threads[-1].start()

    def _follow(self, end: Connection) -> None:
        pool, stripe, is_whole = wire.Pool(), set[Tensor](), False
        try:
            while self._is_open:
                update, reusable = wire.receive(end, pool, self._on_its_device)
                with self._applying:
                    if self._is_open:
                        self._apply(update, stripe)
                pool.give_back(reusable)
                if update.is_whole and not is_whole:
                    is_whole = True
                    self._whole_stripes.release()
        except OSError:
            pass
        except Exception as error:  # the script's optimizer may not take a step for a part of its parameters
            log.warning("The state will be sent when the round changes, and not earlier: %r", error)
        finally:
            end.close()
            if not is_whole:
                self._whole_stripes.release()

    def _on_its_device(self, slot: Slot, tensor: Tensor) -> Tensor:
        return tensor.to(self._devices.get(slot.device, slot.device))

    @torch.no_grad()
    def _apply(self, update: wire.Update, stripe: set[Tensor]) -> None:
        """Applies an update by stepping the optimizer, which skips every parameter that has no gradient."""
        replica, parameters = self._replica, self._parameters
        optimizer = replica.optimizers()[update.optimizer]
        replica.begin_change()
        for place, value in update.values.items():
            stripe.add(parameters[place].copy_(value))
        for place, moments in update.moments.items():
            optimizer.state[parameters[place]] = _laid_out_like(parameters[place], moments)
        for group, settings in zip(optimizer.param_groups, update.settings, strict=True):
            group.update(settings)
        try:
            for place, gradient in update.gradients.items():
                parameters[place].grad = _laid_out_like(parameters[place], gradient)
            _step_without_hooks(optimizer)
        finally:
            for place in update.gradients:
                parameters[place].grad = None
        replica.streamed |= dict.fromkeys(stripe, update.step + 1)


def _laid_out_like(parameter: Tensor, tree: Any) -> Any:
    """Returns the tree with its tensors in the parameter's strides, which a fused optimizer assumes."""

    def lay_out(_: trees.Path, tensor: Tensor) -> Tensor:
        if parameter.is_contiguous() or tensor.shape != parameter.shape:
            return tensor
        return torch.empty_like(parameter, dtype=tensor.dtype).copy_(tensor)

    return trees.replace(tree, Tensor, lay_out)


def _step_without_hooks(optimizer: Any) -> None:
    """Steps the optimizer without its hooks, so that nothing counts this as a training step."""
    inspect.unwrap(type(optimizer).step, stop=lambda step: not getattr(step, "hooked", False))(optimizer)
