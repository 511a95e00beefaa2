"""Defines the messages between the operator, the agent and the training processes. All three import it.

`records` pass between the operator and the agents, through `etcd_gateway`. `channel` and `environment` pass between an
agent and its workers, which here means training processes. It runs in users' images, so it needs only the standard
library, on Python 3.10 or later.
"""
