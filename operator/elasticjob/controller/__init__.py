"""The operator. For each job it takes a snapshot, runs pure rules on it, and carries out their decision.

`main` starts it, `watches` feeds it Kubernetes' watch events, and `monitoring` serves its health and metrics.
"""
