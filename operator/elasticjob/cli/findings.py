"""Formats a rehearsal's result for the terminal. It is readable without colour, and fits 80 columns."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from elasticjob.api.status import ResizeMode
from elasticjob.cli import report
from elasticjob.cli.printing import plain
from elasticjob.rehearsal.result import Check, Result, Verdict

_CONCLUSIONS = {
    Verdict.SAFE: "Safe to run elastically",
    Verdict.UNSAFE: "Not safe to run elastically",
    Verdict.UNKNOWN: "Could not tell",
}
MARKS = {Verdict.SAFE: "ok", Verdict.UNSAFE: "FAIL", Verdict.UNKNOWN: "?", None: "note"}
TITLES = {
    Check.RUN: "Run",
    Check.RESIZABLE: "Resizing",
    Check.RANKS: "Ranks",
    Check.WEIGHTS_RESTORED: "Resuming",
    Check.OPTIMIZER_RESTORED: "Optimizer",
    Check.REPEATED_STEPS: "Repeated steps",
    Check.BATCH: "Global batch",
    Check.RATE: "Learning rate",
    Check.SAMPLES: "Samples",
    Check.DETERMINISM: "Determinism",
    Check.DROPOUT: "Dropout",
    Check.WEIGHTS: "Weights",
    Check.CHECKPOINTS: "Checkpoints",
}
_COLOURS = {Verdict.SAFE: "green", Verdict.UNSAFE: "red", Verdict.UNKNOWN: "yellow", None: "blue"}


def conclusion(result: Result) -> str:
    """Returns the verdict in words. A job that would be held at its full size is safe, but not elastic."""
    if result.verdict is Verdict.SAFE and result.resize_mode == ResizeMode.HELD:
        return "Safe to run, but it would be held at its full size"
    return _CONCLUSIONS[result.verdict]


def of_rehearsal(result: Result) -> RenderableType:
    findings = Table.grid(padding=(0, 2))
    for wraps in (False, False, True):
        findings.add_column(no_wrap=not wraps, overflow="fold")
    for number, finding in enumerate(result.findings):
        mark = Text(MARKS[finding.verdict], _COLOURS[finding.verdict])
        findings.add_row(mark, TITLES[finding.check], Text(plain(finding.message)))
        if finding.advice and all(finding.advice != later.advice for later in result.findings[number + 1 :]):
            findings.add_row("", Text("  What to do", "bold"), Text(finding.advice))
    rows = (
        [c.cause, f"{c.nodes_before} to {c.nodes}", c.step, c.resumed_from, c.repeated_steps, f"{c.stall_seconds:.2f}s"]
        for c in result.changes
    )
    changes: list[RenderableType] = [
        report.table(["CHANGE", "NODES", "AT STEP", "RESUMED FROM", "REPEATED", "STALL"], rows),
        "",
    ]
    last_line = Text(f"{conclusion(result)}.", f"bold {_COLOURS[result.verdict]}")
    return Group("", *(changes if result.changes else []), findings, "", last_line)
