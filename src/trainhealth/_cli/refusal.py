"""The one error that the command line expects."""

from .._text import printable


class Refusal(Exception):
    """Input that cannot be used. The message names the cause, and is shown without a traceback."""


def explain(error: Refusal | OSError) -> str:
    """The cause, on one line and without the name of the file."""
    return printable((isinstance(error, OSError) and error.strerror) or str(error) or repr(error))
