"""What it costs to rehearse a script, and to ship a folder."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch

from benchmarks.figures import WIDE
from benchmarks.table import Table, progress
from tests.support import servers
from tests.support.api import ROOT

COMMAND = Path(sys.executable).with_name("elasticjob")
USUAL_BYTES = 8_000_000


def measure_rehearsal(repeats):
    """The demo runs once, in a new checkout with an empty cache."""
    rehearsal = median(_run([COMMAND, "rehearse", ROOT / "examples/in-place/train.py"])[0] for _ in range(repeats))
    progress("make demo, from cold")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        subprocess.run(["git", "clone", "--quiet", ROOT, f"{folder}/checkout"], check=True)
        demo, _ = _run(["make", "-C", f"{folder}/checkout", "demo"], ELASTICJOB_CACHE=f"{folder}/cache")
    table = Table("From the command to its end", "Time")
    table.add("make demo, from cold", f"{demo:.0f} s")
    table.add("elasticjob rehearse", f"{rehearsal:.0f} s ({rehearsal / demo:.2f}x)")
    table.ratio("time", of=rehearsal, to=demo, margin=WIDE)
    yield table


def measure_folder(repeats):
    """What an empty folder takes is subtracted, or it would hide a cost that grows faster than the folder."""
    names = (f"job-{number}" for number in itertools.count())
    with tempfile.TemporaryDirectory() as folder, servers.control_plane(Path(folder)) as api:

        def ship(size):
            words = ["--kubeconfig", api.kubeconfig, "--image=i", "--nodes=1", "--dir", _code(Path(folder), size)]
            runs = [_run([COMMAND, "run", next(names), *words, "--", "train.py"]) for _ in range(repeats)]
            return [median(column) for column in zip(*runs, strict=True)]

        empty, usual, large = map(ship, (0, USUAL_BYTES, 10 * USUAL_BYTES))
    table = Table("run --dir", "Empty", "8 MB of code", "80 MB", "Growth above empty")
    for at, (name, form) in enumerate({"Time": "{:.2f} s", "Peak memory": "{:.0f} MiB"}.items()):
        more, less = large[at] - empty[at], usual[at] - empty[at]
        cells = (form.format(row[at]) for row in (empty, usual, large))
        table.add(name, *cells, f"{more / less:.1f}x")
        table.ratio(name, of=more, to=less)
    yield table


def _code(parent, size):
    """A folder of real source: as many copies of the first files of torch's as give that size."""
    (folder := parent / f"code-{size}").mkdir()
    (folder / "train.py").touch()
    root, taken = Path(torch.__file__).parent, 0
    for source in sorted(root.rglob("*.py")):
        if (taken := taken + source.stat().st_size) > USUAL_BYTES:
            break
        for copy in range(size // USUAL_BYTES):
            (target := folder / str(copy) / source.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(source.read_bytes())
    return folder


def _run(command, **variables):
    """Its seconds, and its peak memory in MiB. A fork of this process would begin with this one's peak."""
    spy = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    started = time.monotonic()
    peak = subprocess.check_output([sys.executable, "-c", spy, *command], env=os.environ | variables)
    return time.monotonic() - started, int(peak) / 1024
