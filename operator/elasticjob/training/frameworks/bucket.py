"""Keeps a training's checkpoints at the job's `checkpointUrl`, so that its nodes need not share a folder."""

import hashlib
import math
import os
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from elasticjob.protocol.environment import ROUND_VARIABLE
from elasticjob.training.errors import Torn
from elasticjob.training.frameworks import hidden
from elasticjob.training.frameworks.origin import Origin
from elasticjob.training.frameworks.ranks import Highest, is_first_on_its_node, rank
from elasticjob.training.storage import reports
from elasticjob.training.storage.backends import Remote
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
        self.wait = self._uploads.wait

    def require_access(self) -> None:
        self._health.require_access()

    def upload(self, record: Record, origin: Origin, is_in_parts: bool, is_contested: bool) -> None:
        """Starts to upload a checkpoint that this rank has recorded."""
        parts = {self._path(name): files for name, files in record.parts.items()}
        # Another node may have written the best one, and this one has then at most an RNG state under that name.
        best = {path: self._disk.files(path) if origin.has_written(path) else {} for path in record.fields["needs"]}
        fields = {"names": list(record.parts), "fields": record.fields, "origin": origin.export()}
        nodes = int(os.environ["GROUP_WORLD_SIZE"]) if is_in_parts else 1
        self._uploads.submit(Upload(record.step, parts, 0, nodes, _round(), best, fields, is_contested))

    def upload_other_parts(self, step: int, names: Sequence[str], best: Iterable[str]) -> None:
        """Starts to upload this node's files of a checkpoint. There are none if it shares the first node's folder."""
        is_shared = any(record.fields.get("round") == _round() for record in self._folder.records(step))
        paths = [] if is_shared else map(self._path, names), [] if is_shared else best
        parts, needs = ({path: self._disk.files(path) for path in some} for some in paths)
        node, nodes = (int(os.environ[f"GROUP_{name}"]) for name in ("RANK", "WORLD_SIZE"))
        self._uploads.submit(Upload(step, parts, node, nodes, _round(), needs))
        if not is_shared:  # the first node prunes only what it sees
            for name in self._disk.listing():
                if name.endswith(".d") and step_of(name) < self._last_step:
                    self._disk.remove(name)
        self._last_step = step

    def download(self, after: int, highest: Highest) -> None:
        """Gives each node the newest checkpoint after that step, with its record and the training's origin."""
        before = math.inf
        while True:
            group = self._newest(before) if is_first_on_its_node() else ()
            (step,) = highest(group[0].step if group and rank() == 0 else -1)
            if step <= after:
                return
            is_torn = False
            try:
                if group:
                    self._restore(group)
            except Torn as damage:
                is_torn = True
                reports.notice("damaged", f"Skipping the torn checkpoint of step {step}: {damage}.")
            if highest(is_torn) == [0]:
                return
            before = step

    def forget_after(self, step: int) -> None:
        if rank() == 0:
            self._health.persistently(lambda: self._uploads.forget_after(step))

    def finish(self, output: str, highest: Highest) -> None:
        """Waits for the uploads, downloads the best checkpoints, and tells the agent what the script may yet write."""
        self._uploads.wait()
        marker = f"first-node-{_round()}"
        if rank() == 0:
            self._disk.create(marker)
        highest(0)
        if is_first_on_its_node():
            self._health.persistently(lambda: self._uploads.download_best(self._uploads.newest(math.inf)))
            if rank() == 0:
                reports.output(str(Path(output).absolute()), since=0)
            elif not self._disk.exists(marker):  # older files may be from when it was the first node
                reports.output(str(Path(output).absolute()), since=time.time_ns() - _CLOCK_SLACK)
        highest(0)

    def _newest(self, before: float) -> Group:
        return self._health.persistently(lambda: self._uploads.newest(before))

    def _restore(self, group: Group) -> None:
        first, given = group[0], group[0].fields["given"]
        files = self._health.persistently(lambda: self._uploads.download(group))
        parts = {name: files[self._path(name)] for name in given["names"]}
        Origin(self._disk).restore(given["origin"])
        self._folder.add(Record(first.step, given["names"][0], self._folder.owner, parts, given["fields"], first.time))
        self._report(first)

    def _report(self, record: Record) -> None:
        reports.checkpoint(record, f"{self._remote.location}/{record.path}", self._home)

    def _path(self, name: str) -> str:
        return str(Path(self._disk.location, name))


def _round() -> str:
    return os.environ.get(ROUND_VARIABLE, "")
