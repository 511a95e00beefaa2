"""The operator's process. For each job it observes a snapshot, decides on it by pure rules, and acts.

`main` starts it, `watches` feeds it Kubernetes' changes, and `monitoring` serves its health and metrics.
"""
