"""Drives the runs: the unmodified script with no changes, and a job that shrinks, grows and loses its nodes."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from elasticjob.api.job import ElasticJob
from elasticjob.api.spec import ResizePolicy
from elasticjob.api.status import ResizeMode, State
from elasticjob.api.terms import ConditionType
from elasticjob.protocol.recording import Setup, Slowdown
from elasticjob.rehearsal import schedule
from elasticjob.rehearsal.checks import history
from elasticjob.rehearsal.local import job
from elasticjob.rehearsal.local.backend import LocalBackend
from elasticjob.rehearsal.options import Options
from elasticjob.rehearsal.recording import RecordingFolder
from elasticjob.rehearsal.run import LOSS_OF_ALL, Disturbance, Ending, Hold, RecordedRun

_POLL_SECONDS = 0.05
_SLOW = 0.3  # seconds before each step while a change is under way, which needs the job to keep stepping


class Narrator(Protocol):
    """Shows the rehearsal's progress to the user."""

    def say(self, news: str) -> None: ...

    def count(self, steps: int, nodes: int) -> None:
        """Updates the counts of the current run's steps and nodes. It is called at every poll."""


async def undisturbed(options: Options, folder: Path, narrator: Narrator) -> tuple[RecordedRun, ElasticJob]:
    """Runs the script with no adapter on the most nodes, until it has taken enough steps to fit all the changes."""
    narrator.say(f"Running {options.script.name} undisturbed, on {_nodes(options.max_nodes)}.")
    async with _stock("undisturbed", options, folder, narrator, adds_noise=False) as steering:
        run = steering.run

        def has_enough() -> bool:
            saving = _saved_after(run), _is_saved_for(run, options)
            return steering.steps >= (options.steps or options.most_steps) or (
                not options.steps and schedule.is_enough(steering.steps, *saving)
            )

        await steering.until(has_enough)
    return run, steering.backend.job


async def disturbed(
    options: Options, folder: Path, narrator: Narrator, before: RecordedRun
) -> tuple[RecordedRun, ElasticJob]:
    """Runs the script as a job would, through each change, up to the step that the run `before` reached."""
    fewest, most, total = options.min_nodes, options.max_nodes, len(before.recording.steps)
    first, later = schedule.stretches(total, _saved_after(before), _is_saved_for(before, options))
    narrator.say(f"It took {total} steps. Running it again, to go through changes.")
    async with _steering("disturbed", options, folder, narrator, Setup()) as steering:
        steering.run.framework = before.framework

        async def go_through_changes(fewest: int) -> None:
            steering.run.has_one_size, steering.run.is_complete = fewest == most, False
            await steering.train(most, first)
            steering.backend.edit(min_nodes=fewest)
            if fewest < most:
                await steering.shrink(fewest)
                await steering.train(fewest, later)
                await steering.grow(most)
            else:
                await steering.replace_node()
            await steering.train(most, later)
            await steering.kill_node(leaves_room=fewest == most)
            await steering.train(max(fewest, most - 1), min(later, schedule.BEFORE_THE_LOSS))
            await steering.kill_all_nodes(replicas=fewest)
            await steering.train(fewest, 1)
            steering.run.is_complete = True
            await steering.finish(total)

        try:
            await go_through_changes(fewest)
        except _HeldError:
            steering.backend.make_room_for(math.inf)
            await go_through_changes(most)
    return steering.run, steering.backend.job


async def control(options: Options, folder: Path, narrator: Narrator, before: RecordedRun) -> RecordedRun:
    """Repeats the undisturbed run with noise in its gradients. That shows what rounding and chance can explain."""
    narrator.say("The runs differ. Running it undisturbed again, to see how much of that is rounding.")
    async with _stock("control", options, folder, narrator, adds_noise=True) as steering:
        await steering.until(lambda: steering.steps > before.recording.length)
    return steering.run


class _RunOverError(Exception):
    """The run has ended before the awaited condition was met."""


class _HeldError(Exception):
    """The job has just been held at its full size, so it will never train at another."""


class _Steering:
    """Makes changes to one job, and waits for its steps."""

    def __init__(self, backend: LocalBackend, folder: RecordingFolder, timeout: float, narrator: Narrator) -> None:
        self.backend, self.run = backend, RecordedRun()
        self._folder, self._timeout, self._narrator = folder, timeout, narrator
        self._pace, self._rounds_before = Slowdown(), 0  # the rounds that had steps at the latest change

    @property
    def steps(self) -> int:
        return self.run.recording.length

    async def until(self, condition: Callable[[], object]) -> None:
        moved_at = time.monotonic()
        while True:
            status, moved_at = self.backend.job.status, time.monotonic() if self._look() else moved_at
            if status.resize_mode == ResizeMode.HELD and not self.run.hold:
                self._note_hold()
                raise _HeldError
            if condition():
                return
            if status.completion_time:
                self.run.ending = Ending.FINISHED if status.state is State.SUCCEEDED else Ending.FAILED
                if failed := status.condition(ConditionType.FAILED):
                    self.run.reason, self.run.problem = failed.reason, (status.last_failure or failed).message
                raise _RunOverError
            if time.monotonic() - moved_at > self._timeout:
                self.run.ending, self.run.problem = Ending.STUCK, self._why_stuck()
                self.run.stacks = await self.backend.stacks()
                raise _RunOverError
            await asyncio.sleep(_POLL_SECONDS)

    async def train(self, nodes: int, steps: int) -> None:
        """Waits for that many steps in a new round of that size. Later steps are slowed down."""

        def has_trained() -> bool:
            rounds = self.run.recording.rounds()[self._rounds_before :]
            return bool(rounds) and rounds[-1][0].first.ranks == nodes and len(rounds[-1]) >= steps

        self._set_pace(Slowdown(min(steps, self._pace.free_steps or steps), _SLOW))
        await self.until(has_trained)

    async def finish(self, last_step: int) -> None:
        """Waits until the training ends or is past that step, so that any checkpoint of that step is complete."""
        self._set_pace(Slowdown())
        recording = self.run.recording
        wanted = len(recording.steps) + last_step - len(history.of(recording.rounds()).steps)
        await self.until(lambda: len(recording.steps) > wanted)

    async def shrink(self, nodes: int) -> None:
        self._note("shrink", f"Shrinking to {_nodes(nodes)}")
        self.backend.edit(replicas=nodes)

    async def grow(self, nodes: int) -> None:
        self._note("growth", f"Growing to {_nodes(nodes)}")
        self.backend.edit(replicas=nodes)
        await self._hold_until_joined(nodes)

    async def replace_node(self) -> None:
        self._note("replacement", "Replacing the node of rank 0")
        members = self.backend.job.status.ranked_workers
        self.backend.nodes[members[0].name].delete()
        await self._hold_until_joined(len(members), but=members[0].name)

    async def kill_node(self, leaves_room: bool) -> None:
        self._note("killed node", "Killing the node of rank 0")
        members = self.backend.job.status.ranked_workers
        self.backend.make_room_for(len(members) if leaves_room else len(members) - 1)
        self.backend.nodes[members[0].name].delete(grace=0)

    async def kill_all_nodes(self, replicas: int) -> None:
        """Kills all nodes, and scales to `replicas`. The next round would wait if the job wanted more than fit."""
        self._note(LOSS_OF_ALL, "Killing all nodes")
        await self.backend.lose_all_nodes()
        self.backend.make_room_for(replicas)
        self.backend.edit(replicas=replicas)

    async def _hold_until_joined(self, nodes: int, but: str = "") -> None:
        """Pauses training until the new nodes have joined. A small model would finish in the seconds that they load."""
        self._set_pace(self._pace._replace(seconds=math.inf))
        await self.until(lambda: sum(w.joined and w.name != but for w in self.backend.job.status.workers) >= nodes)
        self._set_pace(self._pace._replace(seconds=_SLOW))
        self.run.disturbances[-1] = self.run.disturbances[-1]._replace(time=time.time())

    def _note(self, name: str, news: str) -> None:
        self._narrator.say(f"{news}, after {self.steps} steps.")
        self.run.disturbances.append(Disturbance(name, time.time()))
        self._rounds_before = len(self.run.recording.rounds())

    def _note_hold(self) -> None:
        resizable = self.backend.job.status.condition(ConditionType.RESIZABLE)
        self.run.hold = Hold(resizable.message if resizable else "", time.time())
        if self.steps:
            self._note("hold", "The job is held at its full size")
        else:
            self._narrator.say("The job is held at its full size.")

    def _set_pace(self, pace: Slowdown) -> None:
        self._pace = pace
        self._folder.set_pace(pace)

    def _look(self) -> bool:
        """Reads the new records and the job's status, and returns whether there were new steps."""
        status, recording = self.backend.job.status, self.run.recording
        rounds_before = len(recording.rounds())
        recording.add(records := self._folder.new_records())
        for steps in recording.rounds()[rounds_before:]:
            self._narrator.say(f"  Training on {_nodes(steps[0].first.ranks)}.")
        self.run.resizes_in_place, self.run.resize_mode = status.resized_by == ResizePolicy.IN_PLACE, status.resize_mode
        self.run.framework = self.run.framework or status.framework
        self._narrator.count(self.steps, status.nodes)
        return bool(records)

    def _why_stuck(self) -> str:
        status = self.backend.job.status
        conditions = filter(None, map(status.condition, (ConditionType.PROGRESSING, ConditionType.RUNNING)))
        news = next((condition.message for condition in conditions if condition.status == "False"), "")
        last_lines = self.backend.nodes[status.workers[0].name].log_tail().splitlines()[-5:] if status.workers else []
        return "\n".join([f"No optimizer step came for {self._timeout:g} s. {news}".strip(), *last_lines])


def _stock(
    name: str, options: Options, parent: Path, narrator: Narrator, adds_noise: bool
) -> AbstractAsyncContextManager[_Steering]:
    """Starts a run under `Restart`. That loads no adapter, whose bugs could be in both runs and cancel out."""
    setup = Setup(adds_noise, sets_num_nodes=options.resize_policy is not ResizePolicy.RESTART)
    return _steering(
        name, replace(options, resize_policy=ResizePolicy.RESTART, resume_args=()), parent, narrator, setup
    )


@asynccontextmanager
async def _steering(
    name: str, options: Options, parent: Path, narrator: Narrator, setup: Setup
) -> AsyncIterator[_Steering]:
    """Runs a job, and yields its `_Steering`. If the run ends early, the block is left and `run.ending` says why."""
    (folder := parent / name).mkdir()
    recording = RecordingFolder(folder / "recording", setup)
    async with job.running(name, options.spec(folder, recording.path), folder, options.logs or folder) as backend:
        steering = _Steering(backend, recording, options.timeout, narrator)
        with suppress(_RunOverError):
            yield steering
    steering.run.recording.add(recording.new_records())
    steering.run.recording.add_saves(recording.new_saves(), steering.run.ending is Ending.FINISHED)


def _is_saved_for(run: RecordedRun, options: Options) -> bool:
    """Whether the library or an adapter would keep the state of that undisturbed run's script at a change."""
    return run.resizes_in_place or bool(run.framework and options.resize_policy is not ResizePolicy.RESTART)


def _saved_after(run: RecordedRun) -> list[int]:
    """Returns the numbers of the steps after which the script saved a checkpoint."""
    return [at for at, step in enumerate(run.recording.steps) if any(record.has_saved for record in step.records)]


def _nodes(count: int) -> str:
    return f"{count} node{'s' * (count != 1)}"
