"""How the kit's checks end, other than by passing."""

import traceback


class Fault(Exception):
    """A wrong result that the runner did not notice itself."""


class Skipped(Exception):
    """A check that does not apply here. The message says why."""


def describe(error: Exception) -> str:
    """A fault's message, or any other error with its first cause and the place where that was raised."""
    if isinstance(error, Fault):
        return str(error)
    cause: BaseException = error
    while cause.__cause__:  # Triton wraps an error once for each function that it was compiling
        cause = cause.__cause__
    place = traceback.extract_tb(cause.__traceback__ or error.__traceback__)[-1]
    reason = "" if str(cause) in str(error) else f", from {type(cause).__name__}: {cause}"
    return f"{type(error).__name__}: {error}{reason} ({place.filename}:{place.lineno})"
