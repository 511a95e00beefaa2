"""What a Trainer job's checkpoints cost: the wait for one, the steps during its upload, and the upload's memory."""

import os
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.table import Table, progress
from tests.support.frameworks.same_run import SCRIPTS, observed
from tests.support.jobs.local import local_job
from tests.support.sharded.s3 import BUCKET, S3

MEGABYTES, SAVE_STEPS = 200, 25
_UPLOAD = """import resource, sys
from pathlib import Path
from elasticjob.training.storage.backends import Mounted, Remote
from elasticjob.training.storage.uploads import Upload, Uploads
uploads = Uploads(Remote(sys.argv[2]), lambda record: None)
uploads.submit(Upload(1, {sys.argv[1]: Mounted(Path("/")).files(sys.argv[1])}))
uploads.wait()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)"""


def _gaps(folder, repeats, variables, **spec):
    """Returns the usual step, and how much longer one takes that saves. Each step sleeps, as if for a GPU."""
    sizes = {"BALLAST": MEGABYTES << 18, "SAVE_STEPS": SAVE_STEPS, "STEPS": SAVE_STEPS * (repeats + 1) + 1}
    variables = observed(folder, **variables, **{name: str(size) for name, size in sizes.items()})
    (folder / "pace").write_text("0.1")
    words = [sys.executable, "-m", "torch.distributed.run", str(SCRIPTS / "saving.py")]
    with local_job(folder, variables, words, minNodes=1, maxNodes=1, warmStart=False, **spec) as job:
        job.until_condition("Succeeded", timeout=900)
        steps = job.steps(next((folder / "steps").iterdir()).name)[SAVE_STEPS:]
    gaps = {earlier.number: later.time - earlier.time for earlier, later in pairwise(steps)}
    others = [gap for number, gap in gaps.items() if number % SAVE_STEPS]
    usual = sum(others) / len(others)
    return usual, median(gap for number, gap in gaps.items() if not number % SAVE_STEPS) - usual


def _peak_memory(folder, megabytes, variables):
    with (file := folder / f"{megabytes}.bin").open("wb") as opened:
        opened.truncate(megabytes << 20)
    command = [sys.executable, "-c", _UPLOAD, file, f"s3://{BUCKET}/{megabytes}"]
    env = os.environ | variables | {"PYTHONPATH": os.environ["FRAMEWORKS"]}
    return float(subprocess.run(command, env=env, capture_output=True, check=True).stdout)


def measure(repeats):
    table = Table("Figure", "Baseline", "Ours")
    with tempfile.TemporaryDirectory() as place, S3((folder := Path(place)) / "s3") as s3:
        progress("Saving with stock Trainer, with records, and with uploads")
        _, stock_wait = _gaps(folder / "stock", repeats, {}, resizePolicy="Restart")
        step, wait = _gaps(folder / "recorded", repeats, {})
        uploading_step, _ = _gaps(folder / "uploaded", repeats, s3.variables, checkpointUrl=f"s3://{BUCKET}/run")
        small, large = (_peak_memory(folder, size, s3.variables) for size in (MEGABYTES, 10 * MEGABYTES))
    table.add("The wait for a checkpoint, against stock Trainer", f"{stock_wait:.2f} s", f"{wait:.2f} s")
    table.add("A step during uploads, against none", f"{step * 1000:.1f} ms", f"{uploading_step * 1000:.1f} ms")
    table.add("An upload's peak memory at ten times the size", f"{small:.0f} MiB", f"{large:.0f} MiB")
    table.ratio("wait", of=wait, to=stock_wait)
    table.ratio("step", of=uploading_step, to=step)
    table.ratio("memory", of=large, to=small)
    yield table
