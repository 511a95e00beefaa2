"""Gives Lightning's `Trainer` the job's number of nodes, whatever the script has written."""

import functools
import logging
import os
from typing import Any

from elasticjob.training.frameworks import loading

log = logging.getLogger(__name__)


def give_the_jobs_nodes(kind: Any) -> None:
    """Wraps the Trainer's constructor, so that it gets the job's `num_nodes`."""
    make = kind.__init__

    @functools.wraps(make)
    def make_for_the_job(trainer: Any, **options: Any) -> None:
        """Sets `num_nodes`, unless the script may want a single process, as for prediction or after training."""
        written, nodes = options.get("num_nodes", 1), int(os.environ["GROUP_WORLD_SIZE"])
        is_automatic = options.get("strategy", "auto") == "auto"
        is_for_training = loading.is_before_training() and not (loading.mode == "Auto" and is_automatic)
        if loading.is_loading() and written not in (1, nodes):
            log.warning("The script has num_nodes=%d, but the run is that of the job's %d nodes.", written, nodes)
        if is_for_training or written > 1 or (loading.mode == "Held" and not is_automatic):
            options["num_nodes"] = nodes
            if nodes == 1 and is_automatic and (loading.is_loading() or written > 1):
                options["strategy"] = "ddp"  # as it would be for more
        make(trainer, **options)

    kind.__init__ = make_for_the_job
