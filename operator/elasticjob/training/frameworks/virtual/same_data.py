"""Checks that all processes, and all starts of the script, have loaded the same data."""

import os

from elasticjob.training.errors import NeedsFullSize, SettingsChanged, UnsupportedScript
from elasticjob.training.frameworks.checkpoints import FrameworkCheckpoints
from elasticjob.training.frameworks.virtual import cuts, samples
from elasticjob.training.frameworks.virtual.loader import FullSizeLoader
from elasticjob.training.frameworks.virtual.ranks import Entry, VirtualRanks
from elasticjob.training.groups import messages
from elasticjob.training.model_state.replica import Replica

# In each entry: the checksums of the samples that the job trains with, and whether two nodes have compared those.
_DATA = "data"


def require(loader: FullSizeLoader, ranks: VirtualRanks, replica: Replica, checkpoints: FrameworkCheckpoints) -> None:
    """Raises if the data differs. It is a collective, for the start of a round, once all ranks have the state."""
    rows = messages.gather([loader.settings, loader.checksums])
    recorded, is_compared = ranks.local[0].entry.get(_DATA, ({}, replica.step > 0))
    if cause := _difference(rows):
        if not is_compared:  # so one node has read all ranks' samples from its own data
            checkpoints.forget_after(0)
            replica.begin_change()
        raise UnsupportedScript(cause, "Give every rank the same data, and let the sampler share it out")
    for name, checksum in rows[0][1].items() if replica.step else ():
        if None not in (checksum, recorded.get(name)) and checksum != recorded[name]:
            raise other_samples(name)
    has_other_nodes = len(rows) > int(os.environ["LOCAL_WORLD_SIZE"])
    is_unproved = len(rows) < ranks.full_size and not (has_other_nodes or replica.step) and loader.may_be_cut
    if is_unproved and (place := cuts.place_in_script(only_by_node=len(rows) > 1, of_a_stream=loader.asks_for_ranks)):
        raise NeedsFullSize(f"The script may pick its data by its rank, at {place}.")
    for rank in ranks.local:
        rank.entry[_DATA] = [rows[0][1], is_compared or has_other_nodes or len(rows) == ranks.full_size]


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


def _difference(rows: list[list[dict[str, int | None]]]) -> str | None:
    for rank, (settings, _) in enumerate(rows):
        if settings != rows[0][0]:
            return f"Rank 0 has set up its data with {rows[0][0]}, and rank {rank} with {settings}"
    for name in rows[0][1]:
        if len({checksums.get(name) for _, checksums in rows} - {None}) > 1:
            return f"The ranks have loaded different samples for {name}"
    return None
