"""Time and memory of the migration check and of state conversion. Each case has its own process."""

import argparse
import functools
import resource
import subprocess
import sys
import time
from typing import Any

import jax
import optax
import torch
import transformers

import optx
import optx_torch
from benchmarks import shapes
from benchmarks.timing import clock, peak_resident_growth
from optx import parity

SMALL = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 256,
}


def llama(**sizes: int) -> tuple[torch.nn.Module, dict[str, Any]]:
    """A model without weights, and the shapes of its Flax twin."""
    config: Any = transformers.LlamaConfig(**sizes)  # type: ignore[arg-type]
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    params: dict[str, Any] = {}
    for name, p in model.named_parameters():
        key = "scale" if p.ndim == 1 else "embedding" if "embed" in name else "kernel"
        shape = p.shape[::-1] if key == "kernel" else p.shape
        params[name.removesuffix(".weight")] = {key: jax.ShapeDtypeStruct(shape, "float32")}
    return model, params


def time_check(title: str, model: torch.nn.Module, *arguments: Any, **options: Any) -> None:
    """The time includes that of finding the causes."""
    found: list[str] = []

    def work() -> None:
        report = parity.check(model, *arguments, **options)
        found.extend([finding.cause for finding in report.findings] or [report.verdict])

    seconds, parameters = clock(work), list(model.parameters())
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    print(
        f"| {title}, {sum(p.numel() for p in parameters):,} parameters in {len(parameters):,} "
        f"tensors, {options['total_steps']:,} steps | {seconds:.1f} | {peak / 1e9:.2f} GB, "
        f"whole process | {', '.join(found)} |"
    )


def check_our_recipe(steps: int, **sizes: int) -> None:
    """One recipe on both sides, with clipping, a decay rule and a schedule."""
    model, params = llama(**sizes)
    rate = optx.schedules.warmup_cosine(3e-4, total_steps=steps, warmup_steps=steps // 50)
    group = optx.Group(optx.AdamW(b2=0.95), weight_decay=0.1)
    recipe = optx.Recipe([group], rate, decay=optx.Ndim(min=2), clip_norm=1.0)
    make = functools.partial(optx_torch.build, recipe)
    time_check("check of a recipe", model, make, params, optx.build(recipe), total_steps=steps)


def check_llama(steps: int, **sizes: int) -> None:
    """A port with a fault in its mask and one at the end of its schedule."""
    model, params = llama(**sizes)

    def make(model: torch.nn.Module) -> Any:
        groups = [
            {
                "params": [p for p in model.parameters() if (p.ndim > 1) == decays],
                "weight_decay": 0.1 * decays,
            }
            for decays in (True, False)
        ]
        optimizer = torch.optim.AdamW(groups, 3e-4, betas=(0.9, 0.95))
        return optimizer, transformers.get_cosine_schedule_with_warmup(optimizer, 2000, steps)

    rate = optax.warmup_cosine_decay_schedule(0, 3e-4, 2000, steps + 2000)
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, b2=0.95, weight_decay=0.1))
    time_check("check of a port", model, make, params, tx, total_steps=steps, torch_clip_norm=1.0)


def convert(layers: int) -> None:
    """Stock AdamW to stock Optax and back, on layers of 7 million parameters.

    Each matrix is a Flax kernel, so it is transposed on the way.
    """
    own = {n.replace(".", "_"): s for n, s in shapes.gpt2(layers, vocabulary=1024).items()}
    keys = {name: "kernel" if len(shape) == 2 else "scale" for name, shape in own.items()}
    model = torch.nn.ModuleDict(
        {
            name: torch.nn.Linear(shape[1], shape[0], bias=False)
            if keys[name] == "kernel"
            else torch.nn.RMSNorm(list(shape))
            for name, shape in own.items()
        }
    )
    optimizer, tx = (
        torch.optim.AdamW(model.parameters(), fused=True),
        optax.adamw(1e-3, weight_decay=0.01),
    )
    for p in model.parameters():
        p.grad = p.detach()
    optimizer.step()
    optimizer.zero_grad()
    params = parity.weights_to_flax(
        model, {n: {keys[n]: jax.ShapeDtypeStruct(s[::-1], "float32")} for n, s in own.items()}
    )
    state: list[Any] = []
    state_bytes = 8 * shapes.count(own)

    def report(name: str, work: Any) -> None:
        seconds: list[float] = []
        start = time.process_time()
        growth = peak_resident_growth(lambda: seconds.append(clock(work)))
        print(
            f"| {name}, {shapes.count(own):,} parameters | "
            f"{seconds[0]:.1f} ({time.process_time() - start:.1f} of CPU) | "
            f"{(growth - state_bytes) / 1e6:,.0f} MB beyond the new state's "
            f"{state_bytes / 1e6:,.0f} | |"
        )

    report("to_optax", lambda: state.append(parity.to_optax(model, optimizer, params, tx)))
    optimizer.state.clear()
    report("to_torch", lambda: parity.to_torch(params, state[0], model, optimizer, tx=tx))


CASES = {
    "check-small": lambda: check_llama(10_000, **SMALL),
    "check-7B": lambda: check_llama(100_000),
    "recipe-small": lambda: check_our_recipe(100, **SMALL),
    "recipe-7B": lambda: check_our_recipe(100_000),
    "recipe-2000-tensors": lambda: check_our_recipe(1000, num_hidden_layers=222),
    "convert-30M": lambda: convert(4),
    "convert-300M": lambda: convert(42),
}
QUICK_CASES = ("check-small", "recipe-small", "convert-30M")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="the small cases only")
    parser.add_argument("--case", choices=CASES)
    options = parser.parse_args()
    if options.case:
        CASES[options.case]()
        return
    print("\n| case | seconds | memory | found |\n| --- | --- | --- | --- |", flush=True)
    for case in QUICK_CASES if options.quick else CASES:
        if options.quick:
            CASES[case]()
        else:  # Each gets a process of its own, whose peak memory it reports.
            subprocess.run(
                [sys.executable, "-m", "benchmarks.migration", "--case", case], check=True
            )


if __name__ == "__main__":
    main()
