"""The errors that bad input raises."""

from collections.abc import Iterable
from difflib import get_close_matches


class OptxError(ValueError):
    """Bad input. The message names the setting and its value."""


class KeywordError(OptxError, TypeError):
    """An unknown or missing keyword; a `TypeError` too, as Python's own would be."""


def suggestion(word: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, or all of them."""
    known = list(known)
    nearest = get_close_matches(str(word), known, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(known)}"


def listing(names: Iterable[str], most: int = 8) -> str:
    """Names for a message, cut short where there are many."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def first_line(error: BaseException) -> str:
    """Another library's message, without the lines of context that it appends."""
    return str(error).strip().partition("\n")[0]
