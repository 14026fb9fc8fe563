"""Mistakes that the user can fix, as opposed to faults in Onward."""

import difflib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """The message names the cause and the fix."""

    told_by_another_rank = False


class Diverged(UserError):
    """A loss or a weight is no longer finite."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that points to the choice nearest to a mistyped word."""
    nearest = difflib.get_close_matches(word.lower(), list(choices), n=1, cutoff=0)
    return f"Did you mean '{nearest[0]}'?" if nearest else ""


def described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Turn a `UserError` into a message and exit status 2, with no traceback."""
    try:
        yield
    except UserError as error:
        if not error.told_by_another_rank:
            print(f"onward: {error}", file=sys.stderr, flush=True)
        raise SystemExit(2) from None
