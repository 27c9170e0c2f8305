"""Regular expressions that come from users and files: Python's syntax, within limits.

`re` says what a pattern means, and `regex` runs it, since `re` has no timeout.
"""

import functools
import math
import re
import reprlib

import regex

from optx.spec import checks
from optx.spec.errors import OptxError

MAX_LENGTH = 500_000
MAX_WRITTEN_OUT = 1_000_000
"""`regex` writes `x{1000}` out when it compiles, and takes up to 300 bytes for each character."""
MAX_SECONDS = 1.0

# Only `regex` reads `{i}` as fuzzy matching and `[:alpha:]` as a class. Escapes are skipped.
_EXTENSIONS = re.compile(r"(\\N\{|\\.)|\{(?![0-9]+\}|[0-9]*,[0-9]*\})|(?<=\[):", re.DOTALL)
# In a verbose pattern, white space may stand between a group and its repeat.
_REPEAT = re.compile(r"(?P<of_group>[)\s])?(?:\+|\{(?P<least>[0-9]+)(?P<more>,[0-9]*)?\})")


def check(name: str, pattern: object) -> int:
    """Validate the setting `name`, and return the number of its pattern's groups."""
    if not isinstance(pattern, str):
        raise checks.refuse(name, pattern, "a regular expression, as a string")
    try:
        return int(_compile(pattern).groups)
    except (re.error, regex.error, RecursionError, OverflowError, ValueError) as error:
        raise OptxError(
            f"{name} has a bad regular expression, {_shown(pattern)}: {error}"
        ) from None


def search(pattern: str, text: str) -> "regex.Match[str] | None":
    """`re.search`, or an error if it takes too long."""
    try:
        return _compile(pattern).search(text, timeout=MAX_SECONDS)
    except TimeoutError:
        raise _too_slow(pattern, text) from None


def sub(pattern: str, replacement: str, text: str) -> str:
    """`re.sub`, or an error if it takes too long."""
    try:
        return str(_compile(pattern).sub(replacement, text, timeout=MAX_SECONDS))
    except TimeoutError:
        raise _too_slow(pattern, text) from None


@functools.lru_cache(1 << 14)  # A layout may have a pattern for each of thousands of tensors.
def _compile(pattern: str) -> "regex.Pattern[str]":
    if len(pattern) > MAX_LENGTH:
        raise ValueError(f"it is longer than the limit of {MAX_LENGTH:,} characters")
    re.compile(pattern)
    if len(pattern) * _most_copies(pattern) > MAX_WRITTEN_OUT:
        raise ValueError(
            f"its length times its repeats passes the limit of {MAX_WRITTEN_OUT:,} characters: "
            "split it into several, or repeat with *"
        )
    escaped = _EXTENSIONS.sub(lambda found: found[0] if found[1] else "\\" + found[0], pattern)
    return regex.compile(escaped, regex.VERSION0, cache_pattern=False)


def _most_copies(pattern: str) -> float:
    """How often a character may be written out. Repeated groups count as if they were nested."""
    of_groups, of_characters = [1.0], [1.0]
    for repeat in _REPEAT.finditer(pattern):
        copies = float(repeat["least"]) + bool(repeat["more"]) if repeat["least"] else 2.0
        (of_groups if repeat["of_group"] else of_characters).append(max(copies, 1.0))
    return math.prod(of_groups) * max(of_characters)


def _too_slow(pattern: str, text: str) -> OptxError:
    return OptxError(
        f"the regular expression {_shown(pattern)} takes more than {MAX_SECONDS:g} s on "
        f"{_shown(text)}: write it so that it can match a name in only one way"
    )


def _shown(text: str) -> str:
    shown = reprlib.Repr()
    shown.maxstring = 120
    return shown.repr(text)
