"""The error that users are meant to read."""


class Refusal(ValueError):
    """The error for a setting, model or request that cannot be served correctly.

    Raise it rather than give a wrong result. The user sees the message, so name the cause and what to change.
    """
