"""A Trainer job with a `checkpointUrl` needs no volume."""

import io
import signal

import pytest
import torch

from tests.support.frameworks import on_cluster
from tests.support.frameworks.same_run import SCRIPTS, run_stock
from tests.support.sharded.s3 import BUCKET


@pytest.mark.timeout(900)
def test_a_trainer_job_loses_every_pod_resumes_from_s3_and_leaves_its_model_there(cluster, tmp_path):
    s3, _ = cluster.bucket()
    spec = {"minNodes": 1, "maxNodes": 1, "heartbeatTimeoutSeconds": 20, "checkpointUrl": f"s3://{BUCKET}/run"}
    variables = s3.variables | {"DISK": "/tmp"}
    job = on_cluster.run(cluster, SCRIPTS / "saving.py", pace=1.5, variables=variables, **spec)
    saved = job.until(lambda: job.status.get("checkpoint"), "an uploaded checkpoint", 300)
    assert saved["path"].startswith(f"s3://{BUCKET}/run/")

    (first,) = job.members()
    cluster.delete_pod(job, first, grace=0)
    cluster.signal(first, signal.SIGKILL)
    job.until(lambda: not cluster.processes(first), "the pod's end")
    job.order("pace", "0")
    run_stock(tmp_path, [SCRIPTS / "saving.py"], nodes=1)
    job.until_condition("Succeeded", timeout=300)

    (second,) = {file.name for file in (job.folder / "steps").iterdir()} - {first}
    assert (job.steps(second)[0].number > saved["step"], job.status["failures"]) == (True, 0)
    final, expected = torch.load(io.BytesIO(s3.fetch("run/final.pt"))), torch.load(tmp_path / "disk/out/final.pt")
    torch.testing.assert_close(final, expected, rtol=0, atol=1e-5)
