"""Keeps a second job out of a checkpoint folder that a running job uses."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from elasticjob.training.errors import CannotResume
from elasticjob.training.storage.backends import Storage

_SUFFIX = ".lease"
_RENEW_SECONDS = 4
_RENEWALS_TO_EXPIRE = 3
_PATIENCE = 90  # seconds; a deleted job's pods may still be saving its last step


class Lease:
    """A file that the job's rank 0 keeps touching. Others look only for a change, so no clocks are compared."""

    def __init__(self, backend: Storage, owner: str) -> None:
        """Outside a job, where the owner is "", this does nothing."""
        self._backend, self._name = backend, owner and f".{owner}{_SUFFIX}"
        self._renewer: threading.Thread | None = None
        self._is_released = threading.Event()

    def require_free(self, interrupt_if_due: Callable[[], None]) -> None:
        """Waits until no other job renews a lease here, and raises if one keeps doing so."""
        began = changed_at = time.monotonic()
        before: dict[str, str] = {}
        while self._name and (others := self._others()):
            now = time.monotonic()
            if before != (before := others):
                changed_at = now
                if now - began > _PATIENCE:
                    job = min(others)[1:].removesuffix(_SUFFIX).removesuffix("-run")
                    raise CannotResume(
                        f"The job {job} is running in {self._backend.location}. Give each job a folder of its own."
                    )
            if now - changed_at > _RENEWALS_TO_EXPIRE * _RENEW_SECONDS:
                for name in others:
                    self._backend.remove(name)
            interrupt_if_due()
            time.sleep(_RENEW_SECONDS / 8)

    def hold(self) -> None:
        """Begins to renew the lease, unless this process already does."""
        if self._name and not self._renewer:
            self._renewer = threading.Thread(target=self._renew, name="elasticjob-lease", daemon=True)
            self._renewer.start()

    def release(self) -> None:
        self._is_released.set()
        if self._renewer:
            self._renewer.join(1)  # a lease that outlasts an outage only expires

    def _others(self) -> dict[str, str]:
        listing = self._backend.listing()
        return {name: sign for name, sign in listing.items() if name.endswith(_SUFFIX) and name != self._name}

    def _renew(self) -> None:
        while not self._is_released.is_set():
            with suppress(OSError):  # the checkpoints report a folder that can't be written
                if not self._backend.create(self._name):
                    self._backend.touch(self._name)
            self._is_released.wait(_RENEW_SECONDS)
        with suppress(OSError):
            self._backend.remove(self._name)
