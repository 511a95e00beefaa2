"""Whether a change takes longer the further a Stream has come."""

from pathlib import Path
from statistics import median

from benchmarks.table import Table
from benchmarks.training.jobs import running
from benchmarks.training.stalls import Trial

EARLY, LATE = 100, 10_000


def write_files(folder):
    """No lane comes to the end of its first file."""
    (folder / "hurry").write_text("0")
    for number in range(6):
        (folder / f"{number}.jsonl").write_text(f"{[0.5] * 8}\n" * 200_000)


def measure(repeats):
    with running("Library", {}, script=Path(__file__).with_name("read_lines.py"), prepare=write_files) as (
        cluster,
        job,
    ):
        trial = Trial(cluster, job)
        trial.STEPS_TO_SETTLE = 10
        first = job.until_training(3)[0]
        for step in (EARLY, LATE):
            job.order("hurry", str(step))
            job.until(lambda step=step: job.steps(first)[-1].number > step, f"step {step}", 900)
            for _ in range(repeats):
                for name, nodes in (("Shrink", 2), ("Growth", 3)):
                    with trial.change((name, step), nodes):
                        job.edit(replicas=nodes)
    table = Table("A stream's stall", f"From step {EARLY}", f"From step {LATE:,}")
    for name in ("Shrink", "Growth"):
        early, late = (median(trial.seconds[name, step]) for step in (EARLY, LATE))
        table.add(name, f"{early:.3f} s", f"{late:.3f} s ({late / early:.2f}x)")
        table.ratio(name, of=late, to=early)
    yield table
