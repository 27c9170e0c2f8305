"""A progress bar on standard error, where that is a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

Progress = Callable[[str, float], None]
"""Takes the name of a stage, and the share of it that is done."""


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """Show the bar while the block runs, and give the function that advances it."""
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
    )
    console = Console(stderr=True)
    with progress.Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task("starting", total=1.0)

        def advance(stage: str, done: float) -> None:
            if stage != bar.tasks[0].description:
                bar.reset(task, description=stage)  # The time that remains is the stage's.
            bar.update(task, completed=min(done, 0.999))

        yield advance
