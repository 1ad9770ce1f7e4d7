"""The errors and warnings that users are meant to read."""


class StreamSVDError(Exception):
    """Base of the errors that the command line prints without a traceback."""


class InputError(StreamSVDError, ValueError):
    """The data or an argument cannot be used as given."""


class StoreError(StreamSVDError, ValueError):
    """A store or checkpoint is damaged, unfinished, too new, or in someone else's hands."""


class ResourceError(StreamSVDError, RuntimeError):
    """The job does not fit in the memory limit or on the disk, or workers cannot reach it."""


class ConvergenceWarning(UserWarning):
    """A solve ran out of passes before it reached its tolerance."""
