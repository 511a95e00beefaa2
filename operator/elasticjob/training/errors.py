"""The library's exceptions."""

from elasticjob.protocol import causes


class StateLost(Exception):
    """The job has trained, but no rank holds its complete state and there is no checkpoint to load."""

    __module__ = "elasticjob"  # the name under which a traceback shows it


class Interrupted(BaseException):
    """The round is over. This is a `BaseException`, so that a script's `except Exception` lets it pass."""


class WrongNumbers(Interrupted):
    """The ranks have found wrong numbers, and end the round so that the operator can deal with their machine."""

    cause: str  # one of those in `causes`

    def __init__(self, message: str, step: int, sources: dict[int, str]) -> None:
        """`sources` has the pod of each rank that is known to be at fault."""
        super().__init__(message)
        self.step, self.sources = step, sources


class StepNotFinite(WrongNumbers):
    """A step's gradients are NaN or infinite, so it is undone before its optimizer."""

    cause = causes.NOT_FINITE

    def __init__(self, step: int, sources: dict[int, str] | None = None) -> None:
        super().__init__(f"The gradients of step {step} are NaN or infinite.", step, sources or {})


class RanksDrifted(WrongNumbers):
    """Some ranks' weights differ from the others'."""

    cause = causes.DRIFTED

    def __init__(self, step: int, sources: dict[int, str]) -> None:
        super().__init__(f"The ranks' weights differ at step {step}.", step, sources)


class UnsupportedScript(BaseException):
    """The script does something that would make its run depend on the job's size. The job is held, or fails.

    This and the next three are `BaseException`s, so that a script does not catch one and save an untrained model.
    """

    __module__ = "elasticjob"

    def __init__(self, cause: str, way_out: str = "") -> None:
        super().__init__(f"{cause}. {way_out}." if way_out else f"{cause}.")


class FrameworkFound(BaseException):
    """The script trains with Trainer or Lightning, and must restart so that it sees the full world size."""

    __module__ = "elasticjob"


class NeedsFullSize(BaseException):
    """The script must go through its setup once at the full size, because its ranks divide that work."""

    __module__ = "elasticjob"


class RankZeroMoved(BaseException):
    """The script must restart on the node that has become rank 0, so that it is set up as that rank."""

    __module__ = "elasticjob"


class CannotResume(BaseException):
    """The job can't go on exactly from its checkpoint. A script must not catch this and train anew."""

    __module__ = "elasticjob"


class SettingsChanged(CannotResume):
    """The script has other settings than its checkpoint was trained with, so that resuming would ignore them."""

    __module__ = "elasticjob"


class Torn(Exception):
    """A checkpoint is corrupt or incomplete."""


class StartAgain(BaseException):
    """Some rank could not read its shards. All ranks raise this together, and then search for the state again."""
