"""A holder's end of the streams to the newcomers."""

import heapq
import logging
import math
import queue
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor

from elasticjob.training.connection import Connection
from elasticjob.training.model_state import trees
from elasticjob.training.model_state.replica import Replica
from elasticjob.training.sync import matching
from elasticjob.training.sync.stream import wire

log = logging.getLogger(__name__)

_CONNECT_TIMEOUT = 5
_MOST_UNSENT = 3  # updates. This bounds the host's memory
# How much of the stripe an update adds: what can be copied in a tenth of a step, within these limits.
_BYTES_A_SECOND_OF_STEP, _LEAST_BYTES, _MOST_BYTES = 200 << 20, 8 << 20, 1 << 30


def stripes(sizes: dict[int, int], count: int) -> list[list[int]]:
    """Divides parameter indices into `count` stripes of about equal bytes. Every rank gets the same result."""
    shares: list[tuple[int, int, list[int]]] = [(0, number, []) for number in range(count)]
    for place in sorted(sizes, key=lambda place: -sizes[place]):
        total, number, places = shares[0]
        heapq.heapreplace(shares, (total + sizes[place], number, [*places, place]))
    return [places for _, _, places in sorted(shares, key=lambda share: share[1])]


def trained_sizes(replica: Replica) -> dict[int, int]:
    """Returns the bytes of each parameter that can be streamed, by its index in `matching.candidates`."""
    optimized = set(replica.optimized_parameters())
    return {
        place: p.nbytes for place, p in enumerate(matching.candidates(replica)) if p.requires_grad and p in optimized
    }


class Sender:
    """Copies updates in the training thread, and sends them from another. It gives up if that falls behind."""

    def __init__(self, replica: Replica, stripe: Sequence[int], invitations: Sequence[Sequence[Any]]) -> None:
        """Connects to the newcomers. Each invitation is a `Receiver`'s."""
        self._replica, parameters = replica, matching.candidates(replica)
        self._places = {parameters[place]: place for place in stripe}
        self._sent: set[Tensor] = set()
        self._pool, self._unsent = wire.Pool(), queue.Queue[wire.Packed | None]()
        self._updated_at, self._is_open = time.monotonic(), True
        self._ends = [
            Connection(socket.create_connection((host, port), _CONNECT_TIMEOUT), math.inf) for host, port in invitations
        ]
        threading.Thread(target=self._send_all, args=[invitations], name="elasticjob-stream", daemon=True).start()

    def before_update(self, optimizer: Any) -> None:
        """Queues an update for the optimizer's coming step. The gradients must be the same on all ranks by now."""
        if not self._is_open:
            return
        try:
            if self._unsent.unfinished_tasks >= _MOST_UNSENT:
                raise TimeoutError("the newcomers can't keep up")
            self._unsent.put(wire.pack(self._update_of(optimizer), self._pool))
        except Exception as error:  # such as a sparse gradient. Training must not suffer from it
            log.warning("The state will be sent when the round changes, and not earlier: %s", error)
            self.close()

    def finish(self) -> None:
        """Ends the streams after the updates so far."""
        self._is_open = False
        self._unsent.put(None)

    def close(self) -> None:
        """Ends the streams at once."""
        self.finish()
        for end in self._ends:
            end.shut_down()

    def _update_of(self, optimizer: Any) -> wire.Update:
        own = [p for group in optimizer.param_groups for p in group["params"] if p in self._places]
        new = self._next_parameters(optimizer, own)
        self._sent.update(new)
        return wire.Update(
            step=self._replica.step,
            optimizer=self._replica.optimizers().index(optimizer),
            settings=[{name: v for name, v in group.items() if name != "params"} for group in optimizer.param_groups],
            values={self._places[p]: p for p in new},
            moments={self._places[p]: optimizer.state[p] for p in new if p in optimizer.state},
            gradients={self._places[p]: p.grad for p in own if p in self._sent and p.grad is not None},
            is_whole=len(self._sent) == len(self._places),
        )

    def _next_parameters(self, optimizer: Any, own: list[Tensor]) -> list[Tensor]:
        """Returns the parameters to add to this update, or none while an earlier update is still being sent."""
        before, self._updated_at = self._updated_at, time.monotonic()
        room = min(max((self._updated_at - before) * _BYTES_A_SECOND_OF_STEP, _LEAST_BYTES), _MOST_BYTES)
        new = []
        for parameter in own:
            if (
                parameter not in self._sent
                and room > 0
                and self._unsent.unfinished_tasks < len(self._replica.optimizers())
            ):
                new.append(parameter)
                moments = trees.tensors(optimizer.state.get(parameter)).values()
                room -= parameter.nbytes + sum(moment.nbytes for moment in moments)
        return new

    def _send_all(self, invitations: Sequence[Sequence[Any]]) -> None:
        with suppress(OSError):  # a newcomer has gone or has given up, or a stranger has its port
            for end, invitation in zip(self._ends, invitations, strict=True):
                end.authenticate_server(invitation)
            while packed := self._unsent.get():
                for end in self._ends:
                    wire.send(end, packed)
                self._pool.give_back(packed.buffers)
                self._unsent.task_done()
        self.finish()
        for end in self._ends:
            end.close()
