"""Reads the workers' records of one run, and groups them by step."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from elasticjob.protocol import recording
from elasticjob.protocol.recording import Fingerprint, Inputs, SaveRecord, Setup, Slowdown, StepRecord


@dataclass(eq=False)
class Step:
    """One optimizer step, with each rank's record. Use its cached properties only after the run has ended."""

    records: list[StepRecord] = field(default_factory=list)
    saved: dict[str, list[Fingerprint]] = field(default_factory=dict)  # after it; two files may use the same name

    @property
    def first(self) -> StepRecord:
        """The lowest rank's record, for the values that all ranks have in common."""
        return min(self.records, key=lambda record: record.rank)

    @property
    def is_whole(self) -> bool:
        """Whether every rank has recorded the step. One may have been stopped before it could."""
        return len(self.records) == self.first.ranks

    @cached_property
    def contents(self) -> list[str]:
        return [digest for record in self.records for digest in record.inputs.contents]

    @cached_property
    def indices(self) -> list[int] | None:
        if any(record.inputs.indices is None for record in self.records):
            return None
        return [index for record in self.records for index in record.inputs.indices or ()]

    @property
    def sizes(self) -> tuple[int, int | None]:
        """The batch size by the rows of the model's inputs, and by the DataLoaders' indices if they are known."""
        return len(self.contents), None if self.indices is None else len(self.indices)

    @cached_property
    def weights_before(self) -> Fingerprint:
        return _merged([record.weights_before for record in self._by_rank])

    @cached_property
    def weights(self) -> Fingerprint:
        return _merged([record.weights for record in self._by_rank])

    @cached_property
    def state(self) -> dict[str, Fingerprint]:
        return _merged_by_name([record.state for record in self._by_rank])

    def by_tensor(self, fingerprint: Fingerprint) -> dict[str, Fingerprint]:
        """Splits one of this step's fingerprints into the values of each parameter."""
        values = iter(fingerprint)
        return {name: list(islice(values, count)) for name, count in self.first.tensors.items()}

    @property
    def _by_rank(self) -> list[StepRecord]:
        return sorted(self.records, key=lambda record: record.rank)


Rounds = list[list[Step]]  # each with its steps


class Recording:
    """The steps of one run so far."""

    def __init__(self) -> None:
        self._steps: dict[str, dict[object, dict[int, Step]]] = {}  # by optimizer, round and number
        self._starts = Counter[object]()

    def add(self, records: Iterable[StepRecord]) -> None:
        for record in sorted(records, key=lambda record: record.time):
            # Two rounds can get the same port, and then a rank's first step with it tells them apart.
            self._starts[own := (record.optimizer, record.round, record.ranks, record.rank)] += record.number == 1
            rounds = self._steps.setdefault(record.optimizer, {})
            steps = rounds.setdefault((record.round, record.ranks, self._starts[own]), {})
            steps.setdefault(record.number, Step()).records.append(record)

    def add_saves(self, saves: Iterable[SaveRecord], has_finished: bool) -> None:
        """Attaches each save to the step before it.

        A round's last step is left out, because it may have been undone or its saves cut off. The last step of a
        finished run is kept.
        """
        steps = [step for steps in self.rounds() for step in steps[:-1]] + (self.steps[-1:] if has_finished else [])
        by_time = {step.first.time: step for step in steps}
        for save in saves:
            for name, values in save.tensors.items() if save.after in by_time else ():
                by_time[save.after].saved.setdefault(name, []).append(values)

    @property
    def optimizers(self) -> list[str]:
        """The optimizers' names, in the order of their first steps."""
        return list(self._steps)

    def rounds(self, optimizer: str | None = None) -> Rounds:
        """Returns that optimizer's steps, by round. The default is the first optimizer, by which steps are counted."""
        found = self._steps.get(optimizer or next(iter(self._steps), ""), {})
        return [[steps[number] for number in sorted(steps)] for steps in found.values()]

    @property
    def length(self) -> int:
        """The most steps that one optimizer has taken."""
        return max((sum(map(len, rounds.values())) for rounds in self._steps.values()), default=0)

    @property
    def steps(self) -> list[Step]:
        """All steps of the first optimizer, including repeated ones."""
        return [step for steps in self.rounds() for step in steps]


class RecordingFolder:
    """The folder through which the rehearsal reads the workers' records and sets their pace."""

    def __init__(self, path: Path, setup: Setup) -> None:
        self.path = path
        self._read: dict[Path, int] = {}  # bytes of each file
        path.mkdir()
        (path / recording.SETUP_FILE).write_text(json.dumps(setup))
        self.set_pace(Slowdown())

    def set_pace(self, pace: Slowdown) -> None:
        (new := self.path / f"{recording.PACE_FILE}.new").write_text(json.dumps(pace))
        new.replace(self.path / recording.PACE_FILE)

    def new_records(self) -> list[StepRecord]:
        records = [StepRecord(*fields) for fields in self._new_lines(recording.STEPS_SUFFIX)]
        return [record._replace(inputs=Inputs(*record.inputs)) for record in records]

    def new_saves(self) -> list[SaveRecord]:
        return [SaveRecord(*fields) for fields in self._new_lines(recording.SAVES_SUFFIX)]

    def _new_lines(self, suffix: str) -> list[Any]:
        found = list[Any]()
        for path in self.path.glob(f"*{suffix}"):
            with path.open("rb") as file:
                file.seek(self._read.get(path, 0))
                *lines, unfinished = file.read().split(b"\n")
                self._read[path] = file.tell() - len(unfinished)
            found += map(json.loads, lines)
        return found


def _merged(parts: Sequence[Fingerprint]) -> Fingerprint:
    """Merges the ranks' fingerprints, taking each value from the first rank that has it."""
    if None not in parts[0]:
        return parts[0]
    return [next((value for value in values if value is not None), None) for values in zip(*parts, strict=False)]


def _merged_by_name(parts: Sequence[dict[str, Fingerprint]]) -> dict[str, Fingerprint]:
    names = {name for part in parts for name in part}
    return {name: _merged([part[name] for part in parts if name in part]) for name in names}
