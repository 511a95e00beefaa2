"""Keeps a training's checkpoints at the job's `checkpointUrl`, so that its nodes need not share a folder."""

import hashlib
import math
import os
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from elasticjob.training.errors import Torn
from elasticjob.training.frameworks import hidden
from elasticjob.training.frameworks.origin import Origin
from elasticjob.training.frameworks.ranks import Highest, current_round, is_first_on_its_node, rank, waiting_for_all
from elasticjob.training.storage import reports
from elasticjob.training.storage.backends import Files, Remote
from elasticjob.training.storage.folder import Folder, step_of
from elasticjob.training.storage.record import Record
from elasticjob.training.storage.uploads import Group, Upload, Uploads

_SETTING = "checkpointUrl"
_CLOCK_SLACK = 2 * 10**9  # nanoseconds; a file's time may be rounded down


class Bucket:
    """Uploads what the ranks have recorded in `folder`, and restores that folder on nodes that lack it."""

    def __init__(self, url: str, home: str, folder: Folder, interrupt_if_due: Callable[[], None]) -> None:
        self._home, self._folder, self._disk = home, folder, folder.backend
        training = hashlib.sha256(os.fsencode(self._disk.location)).hexdigest()[:8]
        Remote(url, _SETTING)  # so that a missing driver is named with the user's own URL
        self._remote = Remote(hidden.location(url, f"/{training}"), _SETTING)
        self._uploads = Uploads(self._remote, self._report)
        self._health = health = self._uploads.health
        health.on_change, health.interrupt_if_due = lambda: reports.upload_problem(health.problem), interrupt_if_due
        self._last_step = 0  # of this node's latest part
        self._origin = Origin(self._disk)

    @property
    def is_busy(self) -> bool:
        return self._uploads.is_busy

    def require_access(self) -> None:
        self._health.require_access()

    def upload(self, record: Record, is_in_parts: bool, is_contested: bool, is_deferred: bool) -> None:
        """Starts to upload a checkpoint that this rank has recorded."""
        parts = {self._path(name): files for name, files in record.parts.items()}
        fields = {"names": list(record.parts), "fields": record.fields, "origin": self._origin.export()}
        nodes, best = int(os.environ["GROUP_WORLD_SIZE"]) if is_in_parts else 1, self._written(record.fields["needs"])
        self._uploads.submit(
            Upload(record.step, parts, 0, nodes, current_round(), best, fields, is_contested), is_deferred
        )

    def upload_best(self, step: int, best: Iterable[str]) -> None:
        """Starts to upload those of the best checkpoints that no whole one has taken along, as with weights alone."""
        if any((files := self._written(best)).values()):
            self._uploads.submit(Upload(step, {}, None, best=files))

    def upload_other_parts(self, step: int, names: Sequence[str], best: Iterable[str], is_deferred: bool) -> None:
        """Starts to upload this node's files of a checkpoint. There are none if it shares the first node's folder."""
        node, nodes = (int(os.environ[f"GROUP_{name}"]) for name in ("RANK", "WORLD_SIZE"))
        upload = Upload(step, {}, node, nodes, current_round())
        if not any(record.fields.get("round") == current_round() for record in self._folder.records(step)):
            upload.parts.update({self._path(name): self._disk.files(name) for name in names})
            upload.best.update({path: self._disk.files(path) for path in best})
            for name in self._disk.listing():  # the first node prunes only what it sees
                if name.endswith(".d") and step_of(name) < self._last_step:
                    self._disk.remove(name)
        self._last_step = step
        self._uploads.submit(upload, is_deferred)

    def wait(self, highest: Highest) -> None:
        """Returns once all of those ranks have uploaded all that they have."""
        waiting_for_all(self._uploads.wait, highest)

    def download(self, after: int, highest: Highest) -> None:
        """Gives each node the newest checkpoint after that step, with its record and the training's origin."""
        before = math.inf
        while True:
            group = waiting_for_all(partial(self._newest, before), highest)
            (step,) = highest(group[0].step if group and rank() == 0 else -1)
            if step <= after or highest(not waiting_for_all(partial(self._restore, group), highest)) == [0]:
                return
            before = step

    def forget_after(self, step: int) -> None:
        if rank() == 0:
            self._health.persistently(lambda: self._uploads.forget_after(step))

    def finish(self, outputs: Iterable[str], best: Sequence[str], highest: Highest) -> None:
        """Waits for the uploads, downloads the best checkpoints, and tells the agent what the script may yet write."""
        marker = f"first-node-{current_round()}"
        if rank() == 0:
            self.upload_best(next((record.step for record in self._folder.records()), 0), best)
            self._disk.create(marker)
        self.wait(highest)

        def download_best() -> None:
            if is_first_on_its_node():
                self._health.persistently(lambda: self._uploads.download_best(best))

        waiting_for_all(download_best, highest)
        if rank() == 0 or (is_first_on_its_node() and not self._disk.exists(marker)):
            since = time.time_ns() - _CLOCK_SLACK if rank() else 0  # older files may be from when it was the first node
            for output in outputs:
                reports.output(str(Path(output).absolute()), since)

    def _written(self, best: Iterable[str]) -> dict[str, Files]:
        """Returns the files of those paths. If another node wrote one, this one has at most an RNG state there."""
        return {path: self._disk.files(path) if self._origin.has_written(path) else {} for path in best}

    def _newest(self, before: float) -> Group:
        return self._health.persistently(lambda: self._uploads.newest(before)) if is_first_on_its_node() else ()

    def _restore(self, group: Group) -> bool:
        """Downloads that checkpoint, if there is one. Returns False if it is damaged."""
        if not group:
            return True
        first, given = group[0], group[0].fields["given"]
        try:
            files = self._health.persistently(lambda: self._uploads.download(group))
        except Torn as damage:
            reports.notice("damaged", f"Skipping the torn checkpoint of step {first.step}: {damage}.")
            return False
        parts = {name: files[self._path(name)] for name in given["names"]}
        self._origin.restore(given["origin"])
        self._folder.add(Record(first.step, given["names"][0], self._folder.owner, parts, given["fields"], first.time))
        self._report(first)
        return True

    def _report(self, record: Record) -> None:
        reports.checkpoint(record, f"{self._remote.location}/{record.path}", self._home)

    def _path(self, name: str) -> str:
        return str(Path(self._disk.location, name))
