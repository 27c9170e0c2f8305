"""Time and memory of the migration check and of state conversion. Each case has its own process."""

import argparse
import resource
import subprocess
import sys
import time
from typing import Any

import jax
import optax
import torch
import transformers

from benchmarks import shapes
from benchmarks.timing import clock, peak_resident_growth
from optx import parity

STEPS = {"small": 10_000, "7B": 100_000}
LLAMAS = {
    "small": {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "vocab_size": 256,
    },
    "7B": {},
}


def check_llama(size: str) -> None:
    """A port with a fault in its mask and one at the end of its schedule."""
    steps = STEPS[size]
    config: Any = transformers.LlamaConfig(**LLAMAS[size])  # type: ignore[arg-type]
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    params: dict[str, Any] = {}
    for name, p in model.named_parameters():
        key = "scale" if p.ndim == 1 else "embedding" if "embed" in name else "kernel"
        shape = p.shape[::-1] if key == "kernel" else p.shape
        params[name.removesuffix(".weight")] = {key: jax.ShapeDtypeStruct(shape, "bfloat16")}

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
    reports = []
    seconds = clock(
        lambda: reports.append(
            parity.check(model, make, params, tx, total_steps=steps, torch_clip_norm=1.0)
        )
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    causes = ", ".join(finding.cause for finding in reports[0].findings)
    count = sum(p.numel() for p in model.parameters())
    print(
        f"| check, {count:,} parameters, {steps:,} steps | {seconds:.1f} | {peak / 1e9:.2f} GB, "
        f"whole process | {causes} |"
    )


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
    report("to_torch", lambda: parity.to_torch(params, state[0], model, optimizer))


CASES = {
    "check-small": lambda: check_llama("small"),
    "check-7B": lambda: check_llama("7B"),
    "convert-30M": lambda: convert(4),
    "convert-300M": lambda: convert(42),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="the small cases only")
    parser.add_argument("--case", choices=CASES)
    options = parser.parse_args()
    if options.case:
        CASES[options.case]()
        return
    print("\n| case | seconds | memory | found |\n| --- | --- | --- | --- |", flush=True)
    for case in list(CASES)[:: 2 if options.quick else 1]:
        subprocess.run([sys.executable, "-m", "benchmarks.migration", "--case", case], check=True)


if __name__ == "__main__":
    main()
