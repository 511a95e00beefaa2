"""Tracks the health of the checkpoint storage, and keeps a remote storage's outage from blocking training."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import TypeVar

from elasticjob.training.storage.backends import Remote, Storage

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_ANSWER_SECONDS = 5  # drivers retry for minutes before they raise
_FIRST_ANSWER_SECONDS = 60
_RETRY_SECONDS = 1
LONGEST_OUTAGE = 600  # seconds that a job waits when it can't continue without the storage
_POLL_SECONDS = 0.1


class Health:
    """What the job's status is to say about its checkpoints."""

    def __init__(self, backend: Storage) -> None:
        self.backend = backend
        self.saved_step: int | None = None  # the latest that this rank knows to be stored
        self.write_problem = ""  # why the latest write failed
        self.sharing_problem = ""  # set if this rank does not see what rank 0 writes
        self.on_change: Callable[[], None] = lambda: None  # called from any thread
        self.interrupt_if_due: Callable[[], None] = lambda: None  # ends a wait once the round is over
        self._watcher: threading.Thread | None = None

    @property
    def problem(self) -> str:
        return self.sharing_problem or self.write_problem

    def note_saved(self, step: int | None) -> None:
        self.saved_step, self.write_problem = step, ""
        self.on_change()

    def note_failure(self, error: OSError) -> None:
        problem = f"Can't write to {self.backend.location[:200]}: {error.strerror or str(error):.200}"
        if (problem := problem.rstrip(".") + ".") != self.write_problem:
            log.warning("%s", problem)
        self.write_problem = problem
        self.on_change()

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.note_failure(error)
            raise

    def call_with_timeout(self, request: Callable[[], Result], seconds: float, may_interrupt: bool = True) -> Result:
        """Returns `request()`. For remote storage, raises `TimeoutError` after `seconds`."""
        if not self.backend.is_remote:
            return request()
        answer, give_up_at = Future[Result](), time.monotonic() + seconds

        def ask() -> None:
            try:
                answer.set_result(request())
            except BaseException as error:
                answer.set_exception(error)

        threading.Thread(target=ask, name="elasticjob-storage", daemon=True).start()
        while not wait([answer], _POLL_SECONDS).done:
            if may_interrupt:
                self.interrupt_if_due()
            if time.monotonic() > give_up_at:
                raise TimeoutError("it does not answer")
        return answer.result()

    def require_answer(self, may_interrupt: bool = False) -> None:
        """Raises `OSError` if remote storage does not answer."""
        if self.backend.is_remote:
            self.call_with_timeout(self.backend.listing, _ANSWER_SECONDS, may_interrupt)

    def require_access(self) -> None:
        """Raises unless this rank can write, list and delete in remote storage. It runs at a job's first start."""
        backend = self.backend
        assert isinstance(backend, Remote)

        def try_all() -> None:
            try:
                backend.remove(backend.write_marker())
                backend.listing()
            except OSError as error:
                raise OSError(backend.explain(error)) from error

        try:
            self.call_with_timeout(try_all, _FIRST_ANSWER_SECONDS)
        except OSError as error:
            raise OSError(f"Can't use the {backend.setting} {backend.location}: {error}") from error

    def persistently(self, action: Callable[[], Result]) -> Result:
        """Returns `action()`, retrying through an outage of remote storage for up to ten minutes."""
        give_up_at = time.monotonic() + LONGEST_OUTAGE
        while self.backend.is_remote and time.monotonic() < give_up_at:
            try:
                with self.noting_failure():
                    self.require_answer(may_interrupt=True)
                    result = action()
            except (PermissionError, FileNotFoundError):
                raise
            except OSError:
                self.interrupt_if_due()
                time.sleep(_RETRY_SECONDS)
            else:
                self.note_saved(self.saved_step)
                return result
        return action()

    def watch(self, is_writing: Callable[[], bool], when_back: Callable[[], None]) -> None:
        """Polls remote storage from a thread during a background write, and after a failed one."""

        def ask_until_all_is_well() -> None:
            was_out = False
            while is_writing() or self.write_problem:
                time.sleep(_ANSWER_SECONDS if self.write_problem else _RETRY_SECONDS)
                try:
                    self.require_answer()
                except OSError as error:
                    self.note_failure(error)
                    was_out = True
                    continue
                if self.write_problem and not is_writing():
                    when_back()
                if was_out:  # any other problem stands until a write succeeds
                    self.note_saved(self.saved_step)
                was_out = False

        if self.backend.is_remote and not (self._watcher and self._watcher.is_alive()):
            self._watcher = threading.Thread(target=ask_until_all_is_well, name="elasticjob-storage", daemon=True)
            self._watcher.start()
