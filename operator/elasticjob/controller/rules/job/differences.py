"""Tells whether a part of a job's state differs between its ranks.

Each member then has something that no other has, and any change of members fails the job with `StateDiffers`. So the
rules make no change that can be put off.
"""

from elasticjob.controller.rules.job.plan import Plan


def state_differs(plan: Plan) -> bool:
    """Whether some member of the latest round reports such a part."""
    reports = plan.registrations
    return any(reports[w.name].differing_parts for w in plan.status.ranked_workers if w.name in reports)
