"""What the operator, the agent and the worker say to each other. It is imported in all three processes.

`records` pass between the operator and the agents, through `etcd_gateway`. `channel` and `environment` pass between
an agent and its workers. It runs in users' images, so it needs only the standard library, on Python 3.10 or later.
"""
