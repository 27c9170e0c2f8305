"""The errors that optx raises, and the parts of their messages."""

import importlib.util
from collections.abc import Iterable
from difflib import get_close_matches


class OptxError(ValueError):
    """Bad input. The message names the setting and its value."""


class KeywordError(OptxError, TypeError):
    """An unknown or missing keyword; a `TypeError` too, as Python's own would be."""


class MissingExtra(ModuleNotFoundError):
    """An optional dependency is not installed."""


def require(feature: str, *modules: str, extra: str) -> None:
    """Say which `extra` to install, if one of the `modules` that `feature` needs is missing."""
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise MissingExtra(
            f"{feature} needs {' and '.join(missing)}: install optx-parity with its '{extra}' "
            f"extra (in a clone, pip install '.[{extra}]')",
            name=missing[0],
        )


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
