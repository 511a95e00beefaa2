"""The library's exceptions."""


class StateLost(Exception):
    """The job has trained, but no rank holds its state whole and there is no checkpoint to load."""

    __module__ = "elasticjob"  # the name under which a traceback shows it


class Interrupted(BaseException):
    """The round is over. It is no `Exception`, so that a script's own handlers let it pass."""


class UnsupportedScript(Exception):
    """Under `resizePolicy: InPlace`, the script does something that would make its run depend on the job's size."""

    def __init__(self, cause: str, way_out: str = "") -> None:
        other = "Set resizePolicy: Restart." if not way_out else f"{way_out}, or set resizePolicy: Restart."
        super().__init__(f"{cause}. {other}")


class Torn(Exception):
    """A checkpoint is damaged."""


class StartAgain(BaseException):
    """Some rank could not get its share of the state. All ranks raise this together, and then look for it anew."""
