"""The errors and warnings that users are meant to read.

Their messages are written for Python, and `streamsvd.cli.wording` respells them for a command. So
that it can, a message names an argument in one of three ways: with a value or an equals sign
(``sep=','``, ``sep=``), as its first word (``tol must be``), or else in backticks. Attributes and
functions go in backticks too. Advice that only Python can follow gets a sentence of its own, or
the last clause of one.
"""

import inspect
import sys
import warnings
from contextlib import AbstractContextManager, nullcontext


class StreamSVDError(Exception):
    """Base of the errors that the command line prints without a traceback."""


class InputError(StreamSVDError, ValueError):
    """The data or an argument cannot be used as given."""


class NotFiniteError(InputError):
    """A product came out as NaN or infinity."""

    def __init__(self, message: str | None = None) -> None:
        super().__init__(
            message
            or "A product with the matrix is not finite: the matrix holds NaN or infinity, or "
            "values too large for its dtype. For NaN that means missing, use PCA or "
            "MatrixCompletion."
        )


class StoreError(StreamSVDError, ValueError):
    """A store or checkpoint is damaged, unfinished, too new, or in someone else's hands."""


class ResourceError(StreamSVDError, RuntimeError):
    """The job does not fit in the memory limit or on the disk, or workers cannot reach it."""


class ConvergenceWarning(UserWarning):
    """A solve ran out of passes before it reached its tolerance."""


class TieWarning(UserWarning):
    """The last value asked for equals the next, so the last vectors are one choice of many."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's line, however deep the call."""
    level = outermost = 1
    frame = inspect.currentframe()
    while frame:
        if frame.f_globals.get("__name__", "").partition(".")[0] == "streamsvd":
            outermost = level
        level, frame = level + 1, frame.f_back
    with clear_of_progress():
        warnings.warn(message, category, stacklevel=outermost + 1)


def clear_of_progress() -> AbstractContextManager[None]:
    """Take any progress line off the screen while something is printed, then draw it below."""
    bars = getattr(sys.modules.get("tqdm"), "tqdm", None)
    return nullcontext() if bars is None else bars.external_write_mode(sys.stderr)
