"""`optx explain`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from optx.cli import shapes
from optx.cli.recipes import Configs, Preset, RecipeFile, Settings, read_recipe
from optx.cli.terminal import AsJson, show, show_json, show_table
from optx.cli.user_code import LayoutOption, blaming, load_object, read_layout
from optx.spec.errors import OptxError, listing
from optx.spec.layout import Layout
from optx.spec.layout.blocks import Leaf
from optx.spec.plan import Plan, summary_lines, table_rows
from optx.spec.recipe import Recipe
from optx.spec.review import make_plan, needs_role, plan_leaves

_MODEL_HELP = (
    "MODULE:FUNCTION or FILE.py:FUNCTION, where the function returns a torch model or Flax "
    "parameters. A safetensors file or an Orbax checkpoint will also do. Only shapes are read."
)


def command(
    model: Annotated[str, typer.Option("--model", metavar="MODEL", help=_MODEL_HELP)],
    file: RecipeFile = None,
    preset: Preset = None,
    configs: Configs = None,
    settings: Settings = None,
    layout: LayoutOption = None,
    as_json: AsJson = False,
) -> None:
    """Show what a recipe does with each parameter of a model.

    The table has each parameter's algorithm and weight decay, and the rule that decided them.
    Warnings follow for what looks like a mistake, such as a rule that matches nothing.
    """
    plan = _plan(read_recipe(file, preset, configs, settings), model, read_layout(layout))
    if not plan:
        raise OptxError(f"{model} has no parameters")
    if as_json:
        show_json(plan.to_dict())
        return
    show_table(table_rows(plan))
    show("\n" + "\n".join(summary_lines(plan)))
    for warning in plan.warnings:
        show(f"warning: {warning}", style="yellow")


def _plan(recipe: Recipe, model: str, layout: Layout | None) -> Plan:
    path = Path(model)
    if files := shapes.safetensors_files(path):
        return _plan_of_files(recipe, files, layout)
    if path.is_file():
        raise OptxError(
            f"{model}: name a function in it, as {model}:FUNCTION, or give a .safetensors file"
        )
    value: Any = shapes.read_orbax(path) if path.is_dir() else load_object(model, shapes_only=True)
    if isinstance(value, tuple) and value and hasattr(value[0], "named_parameters"):
        value = value[0]  # The pair that `optx convert` takes.
    with blaming(model):
        if hasattr(value, "named_parameters"):
            import optx_torch

            return optx_torch.explain(recipe, value)
        from optx.transforms.engine import explain

        return explain(recipe, value, layout=layout)


def _plan_of_files(recipe: Recipe, files: list[Path], layout: Layout | None) -> Plan:
    tensors = shapes.read_safetensors(files)
    if any(tensor.role == "kernel" or tensor.name.endswith("/kernel") for tensor in tensors):
        leaves = [Leaf(_flax_path(tensor.name), tensor.shape, tensor.dtype) for tensor in tensors]
        return plan_leaves(recipe, leaves, layout or Layout())
    if unknown := [tensor.name for tensor in tensors if needs_role(recipe, tensor)]:
        raise OptxError(
            "the recipe treats kernels, embeddings and norm weights differently, and a file does "
            f"not say which of them {listing(unknown, 3)} are: give the model, as "
            "--model MODULE:FUNCTION"
        )
    caveat = (
        "a file has no module types and does not mark buffers, "
        "so norms and embeddings went unchecked"
    )
    return make_plan(recipe, tensors, [caveat])


def _flax_path(name: str) -> tuple[str, ...]:
    return tuple(name.replace("/", ".").removeprefix("params.").split("."))
