"""The error that users are meant to read."""


class Refusal(ValueError):
    """Something was asked that cannot be done right. The message names the cause and what to change."""
