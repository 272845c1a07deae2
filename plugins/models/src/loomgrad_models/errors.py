"""The exception of this package."""

from loomgrad.extend import LoomError


class ModelError(LoomError, ValueError):
    """A model is missing, damaged or unsupported, or cannot take the input that it was given."""


def summary(error: BaseException) -> str:
    """Another library's message, on one line."""
    return " ".join(str(error).split()) or type(error).__name__
