"""The library's exceptions."""


class StateLost(Exception):
    """The job has trained, but no rank holds its state whole and there is no checkpoint to load."""

    __module__ = "elasticjob"  # the name under which a traceback shows it


class Interrupted(BaseException):
    """The round is over. It is no `Exception`, so that a script's own handlers let it pass."""


class UnsupportedScript(BaseException):
    """The script does something that would make its run depend on the job's size. The job is held, or fails.

    Like the next three, it is no `Exception`, so that a script can't catch it and save a model that is not trained.
    """

    __module__ = "elasticjob"

    def __init__(self, cause: str, way_out: str = "") -> None:
        super().__init__(f"{cause}. {way_out}." if way_out else f"{cause}.")


class FrameworkFound(BaseException):
    """The script trains with a framework, and has to load again as the run of the full size."""

    __module__ = "elasticjob"


class NeedsFullSize(BaseException):
    """The script has to load once on all its nodes."""

    __module__ = "elasticjob"


class RankZeroMoved(BaseException):
    """Training is over, and the script has to load again so that its end runs on a process that loaded as rank 0."""

    __module__ = "elasticjob"


class Torn(Exception):
    """A checkpoint is damaged."""


class StartAgain(BaseException):
    """Some rank could not get its share of the state. All ranks raise this together, and then look for it anew."""
