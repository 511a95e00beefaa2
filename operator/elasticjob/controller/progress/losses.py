"""Keeps a short history of a job's loss, whose points are spread evenly over all its steps."""

from elasticjob.api.status import LossHistory

MOST_POINTS = 64


def with_point(history: LossHistory | None, step: int, loss: float | None) -> LossHistory | None:
    """Returns the history with that point, unless it follows the last too closely. Steps that were lost are dropped."""
    points = [point for point in zip(history.steps, history.losses, strict=False) if point[0] < step] if history else []
    is_thinned = len(points) >= MOST_POINTS // 2
    usual_gap = (points[-1][0] - points[0][0]) / (len(points) - 1) if is_thinned else 0
    if loss is not None and (not points or step - points[-1][0] >= 0.75 * usual_gap):
        points.append((step, loss))
    if len(points) > MOST_POINTS:
        points = points[::2]
    return LossHistory(steps=[step for step, _ in points], losses=[loss for _, loss in points]) if points else None
