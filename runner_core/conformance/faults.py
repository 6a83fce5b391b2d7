"""How the kit's checks end, other than by passing."""

import traceback


class Fault(Exception):
    """A wrong result that the runner did not notice itself."""


class Skipped(Exception):
    """A check that does not apply here. The message says why."""


def describe(error: Exception) -> str:
    """A fault's message, or any other error with the place where it was raised."""
    if isinstance(error, Fault):
        return str(error)
    place = traceback.extract_tb((error.__cause__ or error).__traceback__ or error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({place.filename}:{place.lineno})"
