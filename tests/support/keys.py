"""Stands in for the Secret that a job's pods have mounted."""

import os


def use_key(folder, job, setenv=os.environ.__setitem__):
    """Makes this process one of that job's."""
    secret = folder / f"{job}-{os.getpid()}"
    secret.mkdir(exist_ok=True)
    (secret / "client.key").write_text(f"the private key of {job}")
    setenv("ELASTICJOB_TLS", str(secret))
