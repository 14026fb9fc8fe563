"""Mistakes that the user can fix, as opposed to faults in Onward."""

import re
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import SequenceMatcher

CLOSE = 0.65  # one wrong letter in three, or two swapped in four


class UserError(Exception):
    """The message names the cause and the fix."""

    told_by_another_rank = False

    def __str__(self) -> str:
        return re.sub(r"(?m)(?<! ) +$", "", super().__str__())  # a line may end in an empty `suggestion`


class NoSuchSplit(UserError):
    """The data has no labelled split of the name that was asked for."""


class BrokenRule(UserError):
    """A user's method or backbone does something that could not be compiled, spread over ranks or resumed."""


class Diverged(UserError):
    """A loss or a weight is no longer finite."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that points to the choice nearest to a mistyped word, or nothing if none is close."""
    word = word.lower()
    close = [choice for choice in choices if is_close(word, choice.lower())]
    nearest = max(close, key=lambda choice: likeness(word, choice.lower()), default=None)
    return "" if nearest is None else f"Did you mean '{nearest}'?"


def is_close(word: str, choice: str) -> bool:
    """Dotted keys go by their last parts, as a long section in common makes any two look alike."""
    return likeness(word.rpartition(".")[2], choice.rpartition(".")[2]) >= CLOSE


def likeness(word: str, choice: str) -> float:
    return SequenceMatcher(None, choice, word).ratio()


def described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Turn a `UserError` into a message and exit status 2, and Ctrl-C into status 130, with no traceback."""
    try:
        yield
    except UserError as error:
        if not error.told_by_another_rank:
            print(f"onward: {error}", file=sys.stderr, flush=True)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        print("onward: stopped by Ctrl-C", file=sys.stderr, flush=True)
        raise SystemExit(128 + signal.SIGINT) from None
