"""The result of a rehearsal. `-o json` prints these models as they are."""

from enum import StrEnum
from typing import Literal

from elasticjob.api.model import Model


class Verdict(StrEnum):
    """Whether the script can be run elastically, or what one finding says about that."""

    SAFE = "Safe"
    UNSAFE = "Unsafe"
    UNKNOWN = "Unknown"


class Check(StrEnum):
    """What a finding is about."""

    RUN = "Run"
    RESIZABLE = "Resizable"
    RANKS = "Ranks"
    WEIGHTS_RESTORED = "WeightsRestored"
    OPTIMIZER_RESTORED = "OptimizerRestored"
    REPEATED_STEPS = "RepeatedSteps"
    BATCH = "GlobalBatch"
    RATE = "LearningRate"
    SAMPLES = "Samples"
    DETERMINISM = "Determinism"
    DROPOUT = "Dropout"
    WEIGHTS = "WeightsAgree"
    CHECKPOINTS = "CheckpointsAgree"


class Finding(Model):
    """The outcome of one check. One without a verdict is a note, which counts neither way."""

    check: Check
    verdict: Verdict | None
    message: str
    advice: str | None = None


class Change(Model):
    """One change of round in the disturbed run."""

    cause: str
    nodes_before: int
    nodes: int
    step: int  # the last step before the change
    resumed_from: int | None  # None if no step produced the weights that it resumed with
    repeated_steps: int
    stall_seconds: float


class Result(Model):
    """All findings, and the verdict that follows from them."""

    version: Literal[1] = 1
    verdict: Verdict
    findings: list[Finding]
    changes: list[Change]
    resize_mode: str | None = None  # as a job's status would have it
    stacks: str | None = None  # of all ranks, if a run was stuck

    @classmethod
    def of(cls, findings: list[Finding], changes: list[Change] | None = None) -> "Result":
        """Derives the verdict from the findings: Unsafe outweighs Unknown, and Safe requires that the weights agree."""
        found = {finding.verdict for finding in findings}
        if not any(finding.check is Check.WEIGHTS and finding.verdict is Verdict.SAFE for finding in findings):
            found.add(Verdict.UNKNOWN)
        verdict = next((worst for worst in (Verdict.UNSAFE, Verdict.UNKNOWN) if worst in found), Verdict.SAFE)
        return cls(verdict=verdict, findings=findings, changes=changes or [])
