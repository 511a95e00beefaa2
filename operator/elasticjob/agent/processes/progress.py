"""Infers the progress of a script that is restarted in each round from its optimizer's steps."""

from elasticjob.agent.in_worker.reports import ReportReader
from elasticjob.protocol.records import Progress, Round


class RestartedProgress:
    """Tracks the progress of this node's first worker across restarts."""

    def __init__(self) -> None:
        self._last_step = 0, 0.0  # its round, and when it ended
        self._stall_ms: int | None = None

    def follow(self, order: Round, reader: ReportReader) -> Progress | None:
        """Returns the progress, or None until the round's first step.

        Every member calls this, since any may have rank 0 in the next round.
        """
        if not (taken := reader.steps):
            return None
        steps = reader.steps_between(0 if self._last_step[0] != order.number else taken - 1, taken)
        if (number := self._last_step[0]) != order.number:
            is_known = 0 < number == order.number - 1
            self._stall_ms = round(1000 * (steps[0].ended_at - self._last_step[1])) if is_known else None
        self._last_step = order.number, steps[-1].ended_at
        start = reader.resumed_from
        return Progress(
            order.number,
            (order.steps if start is None else start) + taken,
            lost=0 if start is None else max(0, order.steps - start),
            stall_ms=self._stall_ms,
            framework=reader.framework,
            resumed_from=start,
            loss=reader.loss(),
        )
