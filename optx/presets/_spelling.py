"""Misspelt keys in a section that also holds other settings, so that any key may be right."""

import re
from collections.abc import Collection, Iterable
from difflib import SequenceMatcher

from optx.spec.errors import KeywordError

_LEAST_RATIO = 0.9
"""`min_lr_scale` and `max_lr_scale` reach 0.83, and `lr_scheduler` and `scheduler` 0.86."""


def refuse_misspelt(section: str, given: Iterable[object], wanted: Collection[str]) -> None:
    """Refuse a key that is nearly one of the `wanted` keys, where that one is absent.

    `section` is the path to the keys with a dot at its end, or empty for the top level.
    """
    keys = dict.fromkeys(map(str, given))
    absent = [name for name in wanted if name not in keys]
    for key in keys:
        if key in wanted:
            continue
        plain = re.sub(r"[-.\s]", "_", key.casefold())
        if near := [name for name in absent if _is_near(plain, name)]:
            name = max(near, key=lambda name: SequenceMatcher(None, plain, name).quick_ratio())
            raise KeywordError(
                f"{section + key!r} is not a key that the preset reads: did you mean {name!r}? "
                f"If it is another setting, give {name} beside it"
            )


def _is_near(key: str, name: str) -> bool:
    if len(key) > 2 * len(name):
        return False
    if key != name and re.sub(r"\d+", "0", key) == re.sub(r"\d+", "0", name):
        return False  # adam_beta3 is a setting of its own.
    return (
        _within_one_edit(key.replace("_", ""), name.replace("_", ""))
        or SequenceMatcher(None, key, name).ratio() >= _LEAST_RATIO
    )


def _within_one_edit(a: str, b: str) -> bool:
    """Whether at most one letter is changed, added, left out, or swapped with the next."""
    while a and b and a[0] == b[0]:
        a, b = a[1:], b[1:]
    return a[1:] in (b[1:], b) or a == b[1:] or a[:2][::-1] + a[2:] == b
