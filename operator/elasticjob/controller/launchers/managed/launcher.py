"""Implements `Launcher` for the Managed launcher, whose agents follow the operator's orders."""

from elasticjob.api.spec import Spec
from elasticjob.controller.planning.plan import Plan


class Managed:
    """The `Launcher` that runs this project's agent in place of torchrun."""

    takes_orders = outlives_etcd = True
    etcd_outage_seconds = 10  # a new etcd costs its workers nothing
    command_advice = "The command must run torchrun, as in `torchrun train.py`."

    def conflict(self, spec: Spec) -> str | None:
        return None  # the agent overrides torchrun's flags

    def may_add_workers(self, plan: Plan) -> bool:
        return not plan.has_outdated_agents

    def etcd_address(self, plan: Plan) -> str | None:
        return plan.snapshot.service_address

    def is_etcds_fault(self, log: str) -> bool:
        return False  # the agent waits for etcd
