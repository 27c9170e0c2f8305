"""`optx presets`."""

import textwrap
from typing import Annotated

import typer

from optx.cli.terminal import AsJson, show, show_json
from optx.presets._projects import PROJECTS
from optx.spec import checks


def command(
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="Only this preset.")] = None,
    as_json: AsJson = False,
) -> None:
    """List each project, its keywords and their defaults."""
    about = {}
    for preset in PROJECTS if name is None else [checks.choice("preset", name, PROJECTS)]:
        project = PROJECTS[preset]
        about[preset] = {
            "source": project.origin,
            "summary": (project.preset.__doc__ or "").partition("\n")[0].removeprefix("Return "),
            "section": project.section,
            "required": [key for key, p in project.keywords.items() if p.default is p.empty],
            "defaults": {
                key: p.default for key, p in project.keywords.items() if p.default is not p.empty
            },
        }
        if not as_json:
            show(f"{preset}  ({project.origin})", style="bold")
            keywords = [
                f"{key} (required)" if p.default is p.empty else f"{key}={p.default!r}"
                for key, p in project.keywords.items()
            ]
            for text in (about[preset]["summary"], ", ".join(keywords)):
                show(textwrap.fill(str(text), 88, initial_indent="  ", subsequent_indent="  "))
            show("")
    if as_json:
        show_json(about)
