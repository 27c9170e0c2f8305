"""Regular expressions that come from users and files: Python's dialect, within limits.

`re` says what a pattern means, and `regex` runs it, since `re` has no timeout.
"""

import functools
import re
import reprlib
from collections.abc import Iterable
from re import _parser  # type: ignore[attr-defined]
from typing import Any

import regex

from optx.spec import checks
from optx.spec.errors import OptxError

MAX_LENGTH = 500_000
MAX_REPEATED = 10_000
"""What repeats may add to a pattern. `regex` writes `x{1000}` out when it compiles."""
MAX_SECONDS = 1.0

# Only `regex` reads `{i}` as fuzzy matching and `[:alpha:]` as a class. Escapes are passed over.
_EXTENSIONS = re.compile(r"(\\N\{|\\.)|\{(?![0-9]+\}|[0-9]*,[0-9]*\})|(?<=\[):", re.DOTALL)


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
    if _written_out(_parser.parse(pattern)) > len(pattern) + MAX_REPEATED:
        raise ValueError(f"its repeats add more than the limit of {MAX_REPEATED:,} characters")
    escaped = _EXTENSIONS.sub(lambda found: found[0] if found[1] else "\\" + found[0], pattern)
    return regex.compile(escaped, regex.VERSION0, cache_pattern=False)


def _written_out(node: Any) -> int:
    """The number of items in a parsed pattern, with each repeat's required rounds written out."""
    if not isinstance(node, _parser.SubPattern):
        return sum(map(_written_out, node)) if isinstance(node, Iterable) else 0
    size = 0
    for operation, operand in node:
        if operation.name.endswith("_REPEAT"):
            least, most, body = operand
            size += (least + (most > least)) * _written_out(body)
        else:
            size += max(_written_out(operand), 1)
    return size


def _too_slow(pattern: str, text: str) -> OptxError:
    return OptxError(
        f"the regular expression {_shown(pattern)} takes more than {MAX_SECONDS:g} s on "
        f"{_shown(text)}: write it so that it can match a name in only one way"
    )


def _shown(text: str) -> str:
    shown = reprlib.Repr()
    shown.maxstring = 120
    return shown.repr(text)
