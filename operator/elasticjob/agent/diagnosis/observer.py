"""Watches one round's workers, and publishes where their time goes."""

import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from elasticjob.agent.diagnosis import global_batch, stacks
from elasticjob.agent.diagnosis.paces import RecentSteps
from elasticjob.agent.diagnosis.pauses import Observation, Pauses
from elasticjob.agent.diagnosis.stacks import Target
from elasticjob.agent.in_worker.reports import ReportReader
from elasticjob.protocol.records import MAX_NAMES, Activity, Place, Round
from elasticjob.protocol.stacks import odd_ones, place_of

log = logging.getLogger(__name__)

_READ_SECONDS = 0.5
_PACE_SECONDS = 10
_PACES_A_SECOND = 32  # of all members together, at most
_WARM_UP_STEPS = 2
# Stacks are collected before the operator would call a pause a hang.
_PAUSE_SECONDS, _PAUSE_STEPS, _START_SECONDS = 8, 5, 60
_LOOK_SECONDS = 3
_PLACES_KEPT_SECONDS = 3


class _Rank:
    def __init__(self, target: Target, reader: ReportReader) -> None:
        self.target, self.reader, self.recent, self.pauses = target, reader, RecentSteps(target.rank), Pauses()
        self._first = self._read = reader.steps

    def read_steps(self) -> bool:
        """Reads the rank's new steps, and returns whether there were any."""
        before, self._read = self._read, self.reader.steps
        self.recent.add(self.reader.steps_between(max(before, self._first + _WARM_UP_STEPS), self._read))
        return self._read > before

    @property
    def batch(self) -> int | None:
        start = max(self._first + 1, self._read - global_batch.MOST_STEPS)
        return global_batch.usual_batch(step.batch for step in self.reader.steps_between(start, self._read))


class Observer:
    """Publishes the workers' step timings while they train, and their code locations while they don't.

    Both are rate-limited.
    """

    def __init__(
        self, order: Round, workers: Mapping[Target, ReportReader], folder: Path, publish: Callable[[Activity], None]
    ) -> None:
        self._ranks = {target.rank: _Rank(target, reader) for target, reader in workers.items()}
        self._publish, self._activity = publish, Activity(order.number)
        self._pace_interval = max(_PACE_SECONDS, len(order.members) / _PACES_A_SECOND)
        self._stepped_at = self._read_at = self._pace_at = self._places_until = time.monotonic()
        self._look_at = self._stepped_at + (_START_SECONDS if order.steps else float("inf"))
        self._has_looked = False
        self._pool = ThreadPoolExecutor(1, "elasticjob-stacks")  # a worker may take a second to answer
        self._looking: Future[list[Observation]] | None = None
        stacks.offer(folder, list(workers))

    def poll(self) -> None:
        """Reads new steps, and collects stacks if steps have stopped. It does not block."""
        if (now := time.monotonic()) < self._read_at:
            return
        self._read_at = now + _READ_SECONDS
        if sum(rank.read_steps() for rank in self._ranks.values()):
            self._note_step(now)
        elif self._looking and self._looking.done():
            self._judge(self._looking.result(), now - self._stepped_at)
            self._looking, self._look_at = None, now + _LOOK_SECONDS
        elif self._looking is None and now >= self._look_at and self._is_unusual(now - self._stepped_at):
            self._looking = self._pool.submit(self._look)

    def report_places(self) -> None:
        """Publishes the workers' current code locations, even if they seem to be doing useful work."""
        self._publish_places([place_of(seen.stack) for seen in self._look()])

    def close(self) -> None:
        self._pool.shutdown(wait=False)

    def _is_unusual(self, paused_for: float) -> bool:
        return paused_for > _PAUSE_STEPS * max(rank.recent.usual_seconds for rank in self._ranks.values())

    def _note_step(self, now: float) -> None:
        if self._has_looked:  # keep the locations a little longer, as the operator may hear of this step late
            self._places_until = now + _PLACES_KEPT_SECONDS
        self._stepped_at, self._look_at, self._looking, self._has_looked = now, now + _PAUSE_SECONDS, None, False
        for rank in self._ranks.values():
            rank.pauses.end()
        activity = self._activity if now < self._places_until else replace(self._activity, places=())
        if activity.batch is None and None not in (batches := [rank.batch for rank in self._ranks.values()]):
            activity = replace(activity, batch=sum(filter(None, batches)))
        if now >= self._pace_at and (paces := [pace for r in self._ranks.values() if (pace := r.recent.pace())]):
            self._pace_at = now + self._pace_interval
            activity = replace(activity, paces=tuple(sorted(paces, key=lambda pace: -pace.busy)[:MAX_NAMES]))
        self._update(activity)

    def _look(self) -> list[Observation]:
        try:
            found = stacks.collect([rank.target for rank in self._ranks.values()])
        except Exception:  # diagnostics must never end a round
            log.exception("Could not collect the workers' stacks.")
            return []
        ranks = [self._ranks[stack.rank] for stack in found]
        return [
            Observation(stack, rank.reader.batches, stacks.bytes_written(rank.target))
            for stack, rank in zip(found, ranks, strict=True)
        ]

    def _judge(self, observations: list[Observation], paused_for: float) -> None:
        places = [self._ranks[seen.stack.rank].pauses.observe(seen, paused_for) for seen in observations]
        if self._has_looked:  # it takes two samples to see progress
            self._publish_places(places)
        self._has_looked = True

    def _publish_places(self, places: list[Place]) -> None:
        odd = odd_ones(places)
        in_order = sorted(places, key=lambda place: (place.doing != "working", place not in odd))
        self._update(replace(self._activity, places=tuple(in_order[:MAX_NAMES])))

    def _update(self, activity: Activity) -> None:
        if activity != self._activity:
            self._activity = activity
            self._publish(activity)
