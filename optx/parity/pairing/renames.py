"""Write `rename` rules that turn given names into given others."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Mapping

from optx.parity.pairing.names import common_start

_MOST_COMMON_RULES = 16
"""Each is tried on every name."""


def appended(first: Mapping[str, str], then: Mapping[str, str]) -> dict[str, str]:
    """Both sets of rules. A pattern that occurs twice needs another spelling to be another key."""
    rules = dict(first)
    for pattern, replacement in then.items():
        while pattern in rules:
            pattern += "(?:)"
        rules[pattern] = replacement
    return rules


def one_by_one(pairs: Mapping[str, str]) -> dict[str, str]:
    # The mark keeps a renamed name from being renamed again, as it would be in a swap.
    rules = {f"^{re.escape(old)}$": f"={new}" for old, new in pairs.items() if old != new}
    return {**rules, "^=": ""} if rules else {}


def short_rules(pairs: Mapping[str, str]) -> dict[str, str]:
    rules = {}
    for pattern, replacement in _common_rules(pairs):
        renamed = {re.sub(pattern, replacement, old): new for old, new in pairs.items()}
        right = [sum(itertools.starmap(str.__eq__, p.items())) for p in (pairs, renamed)]
        keeps = all(renamed.get(old) == new for old, new in pairs.items() if old == new)
        if pattern not in rules and len(renamed) == len(pairs) and keeps and right[1] > right[0]:
            rules[pattern], pairs = replacement, renamed
    families: dict[str, dict[str, str]] = {}
    for old, new in pairs.items():
        (a, _, key), (b, _, other) = old.rpartition("."), new.rpartition(".")
        old, new = (f"{a}.", f"{b}.") if a and b and key == other else (old, new)
        families.setdefault(re.sub(r"\d+", "0", old), {})[old] = new
    # A module's rule would also catch the modules inside it, so theirs come first.
    for form in sorted(families, key=lambda form: -form.rstrip(".").count(".") - (form[-1] != ".")):
        alike: dict[str, dict[str, str]] = {}
        for old, new in families[form].items():
            if old != new:
                alike.setdefault(re.sub(r"\d+", "0", new), {})[old] = new
        for group in alike.values():
            rules.update(_numbered_rules(group, families[form]))
    return rules


def _common_rules(pairs: Mapping[str, str]) -> list[tuple[str, str]]:
    """Rules that often settle many names at once: linen's `name_0`, and an outer torch module."""
    numbered = Counter(word for old in pairs for word in re.findall(r"(\w+)_\d+\.", old))
    words = [word for word, _ in numbered.most_common(_MOST_COMMON_RULES)]
    rules = [(rf"\b{word}_(\d+)\.", rf"{word}.\1.") for word in words]
    roots = common_start(new.split(".")[:-1] for new in pairs.values())
    outer = [("^", ".".join(roots[:depth]) + ".") for depth in range(len(roots), 0, -1)]
    return [*outer, *rules, *outer]


def _numbered_rules(pairs: Mapping[str, str], family: Collection[str]) -> dict[str, str]:
    """One rule for names that differ only in numbers, if it suits them and catches no other."""
    old, new = (
        list(zip(*(re.split(r"(\d+)", name) for name in names), strict=True))
        for names in (pairs, pairs.values())
    )
    varying = [column for column in old if len(set(column)) > 1]
    if all(len(set(column)) == 1 or column in varying for column in new):
        pattern = "".join(r"(\d+)" if column in varying else re.escape(column[0]) for column in old)
        replacement = "".join(
            rf"\{varying.index(column) + 1}" if column in varying else column[0] for column in new
        )
        caught = filter(re.compile(pattern).fullmatch, family) if varying else ()
        if all(name in pairs for name in caught):
            return {f"^{pattern}" + ("" if pattern.endswith(".") else "$"): replacement}
    by_number: dict[str, dict[str, str]] = {}
    for (name, target), number in zip(pairs.items(), varying[-1], strict=True):
        by_number.setdefault(number, {})[name] = target
    rules = {}
    for chosen in by_number.values():
        rules.update(_numbered_rules(chosen, family))
    return rules
