"""YAML and JSON files, read as people really save them and within fixed limits."""

import json
import os
import re
from pathlib import Path
from typing import Any

import yaml
from yaml.composer import Composer

from optx.spec.errors import OptxError
from optx.spec.io.files import replacing

MAX_BYTES = 1 << 20
MAX_DEPTH = 64
MAX_NODES = 200_000
"""Counted with every alias expanded."""

_INTEGER = re.compile(r"[-+]?[0-9][0-9_]{0,40}\Z")
_FLOAT = re.compile(r"[-+]?([0-9][0-9_]*\.?[0-9_]*|\.[0-9][0-9_]*)([eE][-+]?[0-9]+)?\Z")
_LONGEST_NUMBER = 64
_TOO_DEEP = f"nesting is deeper than the limit of {MAX_DEPTH} levels"


def unquote(value: Any) -> Any:
    """The number or boolean that a string spells, or else the value as it is."""
    if not isinstance(value, str) or len(value) > _LONGEST_NUMBER:
        return value
    text = value.strip()
    if _INTEGER.match(text):
        return int(text.replace("_", ""))
    if _FLOAT.match(text):
        return float(text.replace("_", ""))
    return {"true": True, "false": False}.get(text.lower(), value)


class _Loader(Composer, yaml.CSafeLoader):
    """Builds plain data and nothing else: a tag that names code becomes a `Tagged`.

    libyaml parses, and PyYAML's own composer joins the nodes, so that they can be counted before
    any alias is expanded.
    """

    def __init__(self, text: str) -> None:
        yaml.CSafeLoader.__init__(self, text)
        Composer.__init__(self)
        self._count = self._depth = 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event: Any = self.peek_event()
        _check_size(self._count, self._depth)
        before = self._count
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent) and node not in self._sizes:
            raise OptxError(f"the alias *{event.anchor} contains itself")
        self._count = before + self._sizes.setdefault(node, 1 + self._count - before)
        _check_size(self._count, self._depth)
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    line = key.start_mark.line + 1
                    raise OptxError(f"duplicate key {key.value!r} on line {line}")
                seen.add(key.value)
        return node

    def construct_tuple(self, node: yaml.SequenceNode) -> list[Any]:
        return self.construct_sequence(node)

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        # YAML 1.1 would read 0100 as octal and 1:30 as 90.
        number = unquote(node.value)
        if isinstance(number, str) and number.lower().lstrip("+-") in (".inf", ".nan"):
            return float(number.replace(".", ""))
        return number


class Tagged(str):
    """Stands where a file had a value with a tag of its own, such as `!!python/object`."""


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _Loader.construct_tuple)
_Loader.add_constructor(None, lambda _, node: Tagged(f"<{node.tag}>"))


def _check_size(count: int, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise OptxError(_TOO_DEEP)
    if count > MAX_NODES:
        raise OptxError(f"it passes the limit of {MAX_NODES:,} values, with any aliases expanded")


def _within_limits(data: Any) -> Any:
    level, count, depth = [data], 0, 0
    while level := [node for node in level if isinstance(node, dict | list)]:
        level = [x for node in level for x in (node.values() if isinstance(node, dict) else node)]
        count, depth = count + len(level), depth + 1
        _check_size(count, depth)
    return data


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise OptxError(f"duplicate key {key!r}")
        result[key] = value
    return result


def parse(text: str, *, as_json: bool = False) -> Any:
    """The data in a YAML or JSON text."""
    try:
        if not as_json:
            return _within_limits(yaml.load(text, Loader=_Loader))
        # A low estimate comes first, since the objects take up to thirty times the text's size.
        _check_size(sum(map(text.count, ",[{")) // 3, 0)
        return _within_limits(json.loads(text, object_pairs_hook=_json_object))
    except OptxError:
        raise
    except RecursionError:
        raise OptxError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise OptxError(f"bad or cut-off JSON on line {error.lineno}: {error.msg}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        if re.match(r" *\t", "".join(text.splitlines()[line : line + 1])):
            raise OptxError(f"line {line + 1} is indented with a tab; YAML needs spaces") from None
        problem = ", ".join(filter(None, (error.context, error.problem)))
        if "nesting depth" in problem:  # The parser looks ahead, and can reach its own limit first.
            raise OptxError(_TOO_DEEP) from None
        raise OptxError(f"bad or cut-off YAML on line {line + 1}: {problem}") from None
    except (yaml.YAMLError, ValueError, TypeError, LookupError) as error:
        raise OptxError(f"it cannot be parsed: {' '.join(str(error).split())}") from None


def _decode(raw: bytes) -> str:
    try:
        return raw.decode(json.detect_encoding(raw))  # YAML tells encodings apart as JSON does.
    except UnicodeDecodeError as error:
        raise OptxError(f"it is not UTF-8 or UTF-16 text (at byte {error.start})") from None


def read(path: str | os.PathLike[str], *, max_bytes: int = MAX_BYTES) -> dict[Any, Any]:
    """The mapping in a file. Every error names the file."""
    try:
        with open(os.fspath(path), "rb") as file:
            size = os.fstat(file.fileno()).st_size  # A pipe has none.
            raw = b"" if size > max_bytes else file.read((size or max_bytes) + 1)
        if max(size, len(raw)) > max_bytes:
            raise OptxError(f"its size passes the limit of {max_bytes >> 20} MiB")
        text = _decode(raw)
        data = parse(text, as_json=Path(path).suffix.lower() == ".json") if text.strip() else None
        if data is None or data == {}:
            raise OptxError("the file is empty")
        if not isinstance(data, dict):
            raise OptxError("it does not hold 'key: value' settings; is it cut off?")
    except OSError as error:
        raise OptxError(f"{path}: {error.strerror}") from None
    except OptxError as error:
        raise OptxError(f"{path}: {error}") from None
    return data


def file_format(path: str | os.PathLike[str]) -> str:
    """`json` or `yaml`, by the suffix of a file that is to be written."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".json", ".yaml", ".yml"):
        raise OptxError(f"{path}: the name must end in .json, .yaml or .yml")
    return "json" if suffix == ".json" else "yaml"


def write(path: str | os.PathLike[str], data: dict[str, Any]) -> None:
    """Write JSON or YAML, by the file's suffix."""
    if file_format(path) == "json":
        text = json.dumps(data, indent=2) + "\n"
    else:
        text = yaml.dump(
            data, Dumper=yaml.CSafeDumper, sort_keys=False, allow_unicode=True, width=100
        )
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")
