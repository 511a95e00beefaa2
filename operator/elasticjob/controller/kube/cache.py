"""Caches one job's children of one kind."""

from collections.abc import Callable, Iterable, Iterator

from elasticjob.api.model import Json

_REMEMBERED_DELETIONS = 256


def version(body: Json) -> int:
    """Returns an object's resourceVersion, as a number that can be compared."""
    return int(body["metadata"]["resourceVersion"])


class Cache:
    """The latest known version of each child, whether from a watch, a listing or the operator's own write.

    Those arrive out of order, so it never goes back to an older version, or restores an object that was deleted.
    """

    def __init__(self, trim: Callable[[Json], Json] = dict) -> None:
        self._trim = trim
        self._bodies: dict[str, Json] = {}
        self._deleted: list[str] = []
        self._listed_version = 0

    def __iter__(self) -> Iterator[Json]:
        return iter(self._bodies.values())

    def __len__(self) -> int:
        return len(self._bodies)

    def named(self, name: str) -> Json | None:
        return next((body for body in self if body["metadata"]["name"] == name), None)

    def put(self, body: Json) -> None:
        uid = body["metadata"]["uid"]
        known = self._bodies.get(uid)
        if uid not in self._deleted and version(body) > (version(known) if known else self._listed_version):
            self._bodies[uid] = self._trim(body)

    def remove(self, uid: str) -> None:
        self._bodies.pop(uid, None)
        self._deleted = [*self._deleted, uid][-_REMEMBERED_DELETIONS:]

    def replace(self, bodies: Iterable[Json], listed_version: int) -> None:
        """Replaces the contents with a full listing, but keeps objects that are newer than it.

        Only a listing shows a deletion that a broken watch has missed.
        """
        self._bodies = {uid: body for uid, body in self._bodies.items() if version(body) > listed_version}
        self._listed_version = 0
        for body in bodies:
            self.put(body)
        self._listed_version = listed_version
