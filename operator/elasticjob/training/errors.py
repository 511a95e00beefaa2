"""The library's exceptions."""


class StateLost(Exception):
    """The job has trained, but no rank holds its state whole and there is no checkpoint to load."""

    __module__ = "elasticjob"  # the name under which a traceback shows it


class Interrupted(BaseException):
    """The round is over. It is no `Exception`, so that a script's own handlers let it pass."""
