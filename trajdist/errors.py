"""Errors that a user can act on. The command line prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

MAX_LISTED_ERRORS = 10


class TrajdistError(Exception):
    """An error whose message names the cause and, where there is one, the remedy."""


class DivergenceError(TrajdistError):
    """A loss, a gradient or a prediction is not finite."""


class OtherRankError(TrajdistError):
    """An error that stops this rank only because another rank has failed."""


def raise_if_errors(heading: str, error_messages: Iterable[str]) -> None:
    """Raise one `TrajdistError` that lists `error_messages` under `heading`, if there are any.

    Messages beyond the first `MAX_LISTED_ERRORS` are only counted.
    """
    lines = list(error_messages)
    if len(lines) > MAX_LISTED_ERRORS:
        lines[MAX_LISTED_ERRORS:] = [f"... and {len(lines) - MAX_LISTED_ERRORS} more"]
    if lines:
        raise TrajdistError("\n  ".join([f"{heading}:", *lines]))


def find_closest_match(query: str, choices: Iterable[str]) -> str:
    """Return the element of the non-empty `choices` that is spelled most like `query`."""
    return get_close_matches(query, list(choices), n=1, cutoff=0)[0]
