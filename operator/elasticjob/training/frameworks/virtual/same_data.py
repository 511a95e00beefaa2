"""Checks that all processes, and all starts of the script, have loaded the same data."""

from elasticjob.training.errors import SettingsChanged, UnsupportedScript
from elasticjob.training.frameworks.virtual import samples
from elasticjob.training.frameworks.virtual.loader import FullSizeLoader
from elasticjob.training.frameworks.virtual.ranks import Entry, VirtualRanks

_DATA = "data"  # in each entry: a list that begins with the checksums of the samples that the job trains with
_WAY_OUT = "Give every rank the same data, and let the sampler share it out"


def require_alike(rows: list[list[dict[str, int | None]]]) -> None:
    """Raises if the ranks' data differs. Each row has a loader's settings and its checksums."""
    for settings, _ in rows:
        if settings != rows[0][0]:
            cause = f"Rank 0 has set up its data with {rows[0][0]}, and another rank with {settings}"
            raise UnsupportedScript(cause, _WAY_OUT)
    for name in rows[0][1]:
        if len({checksums.get(name) for _, checksums in rows} - {None}) > 1:
            raise UnsupportedScript(f"The ranks have loaded different samples for {name}", _WAY_OUT)


def require_as_before(loader: FullSizeLoader, ranks: VirtualRanks, has_trained: bool) -> None:
    """Raises if the job has trained with other samples. It is for the start of a round, once the state has come."""
    recorded = ranks.local[0].entry.get(_DATA, [{}])[0]
    for name, checksum in loader.checksums.items() if has_trained else ():
        if None not in (checksum, recorded.get(name)) and checksum != recorded[name]:
            raise other_samples(name)
    for rank in ranks.local:
        rank.entry[_DATA] = [loader.checksums]


def other_samples(purpose: str) -> SettingsChanged:
    """Returns the error for samples that are not those that the job has trained with."""
    return SettingsChanged(
        f"The job can't resume, because its {purpose} data has other samples than before. Restore that data, or "
        "create a new job. If the script splits or shuffles its data while it loads, give that a seed."
    )


def checksums_in(entry: Entry) -> samples.Checksums:
    """Returns the checksum of the training samples that an entry has, as a held job would have recorded it."""
    checksum = entry.get(_DATA, [{}])[0].get("training")
    return {} if checksum is None else {f"{samples.READ} 0": checksum}
