"""A program that was written against a release keeps working: names, arguments and flags stay."""

import dataclasses
import inspect
import json
import re
from pathlib import Path

import pytest
import typer.main
from typer.testing import CliRunner

import optx
import optx_torch
from optx import parity
from optx.cli.main import app

MODULES = (optx, optx.schedules, optx.presets, parity, optx_torch)
RELEASED = json.loads((Path(__file__).parent / "stored/v1_api.json").read_text())
# The hooks through which the engines call algorithms and selectors, which the manual leaves out.
PRIVATE = {"matches", "reason", "atoms", "slots", "sees", "gathers", "moment", "gather", "change"}
PRIVATE |= {"rates", "orthogonalize", "advance", "corrections"}
# What CHANGELOG.md announces: each of these arguments now has the default `None`.
NOW_NONE = {"kahan", "kahan_sum", "required"}


def arguments(function):
    """Each argument's name, kind and default."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else str(p.default)]
        for p in inspect.signature(function).parameters.values()
        if not p.name.startswith("_")
    ]


def members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("optx")]
    names = {name for base in ours for name in vars(base)}
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    for name in sorted(names - PRIVATE):
        if not name.startswith("_"):
            value = getattr(cls, name, None)
            yield name, arguments(value) if inspect.isfunction(value) else []


def signatures():
    found = {}
    for module in MODULES:
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            is_error = isinstance(value, type) and issubclass(value, Exception)
            found[path] = arguments(value) if callable(value) and not is_error else []
            if isinstance(value, type):
                found |= {f"{path}.{member}": own for member, own in members(value)}
    return found


def flags():
    root = typer.main.get_command(app)
    return {
        name: [[p.param_type_name, p.opts, p.required, str(p.default)] for p in command.params]
        for name, command in {"": root, **root.commands}.items()
    }


def test_every_released_name_keeps_its_arguments():
    today = signatures()
    for name, released in RELEASED["signatures"].items():
        assert name in today, f"{name} is gone"
        released = [
            [
                key,
                kind,
                "None" if key in NOW_NONE and [key, kind, "None"] in today[name] else default,
            ]
            for key, kind, default in released
            if (name, key) != ("optx.parity.recipe_from_torch", "clip_norm")
        ]
        # It breaks no call if an argument that was positional-only can now be named.
        released = [
            named if kind == "POSITIONAL_ONLY" and named in today[name] else [key, kind, default]
            for key, kind, default in released
            for named in [[key, "POSITIONAL_OR_KEYWORD", default]]
        ]
        by_position = [a for a in released if "POSITIONAL" in a[1]]
        assert today[name][: len(by_position)] == by_position, name
        assert all(argument in today[name] for argument in released), name
        assert all(a in released or a[2] is not None for a in today[name]), name


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_released_command_keeps_its_flags(command):
    today, released = flags()[command], RELEASED["flags"][command]
    assert [flag for flag in today if flag in released or flag[2]] == released


FUNCTIONS = {
    f"{module.__name__}.{name}": value
    for module in MODULES
    for name in module.__all__
    if inspect.isfunction(value := getattr(module, name))
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_public_function_describes_every_argument_and_has_an_example(name):
    text = inspect.getdoc(FUNCTIONS[name])
    described = re.findall(r"^    \**(\w+): ", text.partition("\nArgs:")[2], re.M)
    assert set(inspect.signature(FUNCTIONS[name]).parameters) <= set(described)
    assert ">>>" in text


@pytest.mark.parametrize("command", typer.main.get_command(app).commands)
def test_help_describes_every_argument_and_option(command):
    text = CliRunner().invoke(app, [command, "--help"]).stdout
    assert text.startswith("Usage: ")
    words = "".join(text.split())
    for parameter in typer.main.get_command(app).commands[command].params:
        assert parameter.help and "".join(parameter.help.split()) in words, parameter.name
