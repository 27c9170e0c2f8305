"""`optx presets`."""

import textwrap
from typing import Annotated, Any

import typer

from optx.cli.terminal import AsJson, show, show_json
from optx.presets._projects import PROJECTS, Project
from optx.spec import checks


def command(
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="Show only this preset.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the presets and their keywords.

    A preset is a recipe that reproduces the optimizer of a public project. Other commands take it
    as --preset NAME, and its keywords as --set KEY=VALUE.
    """
    names = PROJECTS if name is None else [checks.choice("preset", name, PROJECTS)]
    if as_json:
        show_json({preset: _as_data(PROJECTS[preset]) for preset in names})
        return
    for preset in names:
        project = PROJECTS[preset]
        keywords = [
            f"{key}={project.defaults[key]!r}" if key in project.defaults else f"{key} (required)"
            for key in project.keywords
        ]
        show(f"{preset}  ({project.origin})", style="bold")
        for text in (project.summary, f"Keywords: {', '.join(keywords)}"):
            show(textwrap.fill(text, 88, initial_indent="  ", subsequent_indent="  "))
        show("")


def _as_data(project: Project) -> dict[str, Any]:
    return {
        "source": project.origin,
        "summary": project.summary,
        "section": project.section,
        "required": [key for key in project.keywords if key not in project.defaults],
        "defaults": project.defaults,
    }
