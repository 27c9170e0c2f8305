"""The CPU time of `optx.parity.match` on models whose names differ from their twins'."""

import argparse
import hashlib
import time
from collections.abc import Callable
from typing import Any

import jax
import torch

from optx import parity

WIDTH = 16
LAYERS = ("q", "k", "v", "out")
"""Each has a kernel and a bias, and only names or values tell them apart."""


def _unrelated(block: int, layer: str) -> str:
    return "m" + hashlib.sha256(f"{block}{layer}".encode()).hexdigest()[:8]


CASES: dict[str, tuple[Callable[[int, str], str], bool]] = {
    "other containers, shapes only": (lambda block, layer: f"Block_{block}/{layer}", False),
    "automatic names, copied weights": (lambda b, x: f"Dense_{4 * b + LAYERS.index(x)}", True),
    "unrelated names, copied weights": (_unrelated, True),
    "unrelated names, shapes only": (_unrelated, False),
}
"""How the twin names a layer, and whether it has the weights."""


def measure(tensors: int, name: Callable[[int, str], str], copied: bool) -> tuple[float, int]:
    """Seconds, and how many leaves were paired."""
    blocks = [
        {layer: torch.nn.Linear(WIDTH, WIDTH) for layer in LAYERS}
        for _ in range(tensors // (2 * len(LAYERS)))
    ]
    model = torch.nn.ModuleDict({"layers": torch.nn.ModuleList(map(torch.nn.ModuleDict, blocks))})
    params: Any = {
        name(number, key): {"kernel": x.weight.detach().numpy().T, "bias": x.bias.detach().numpy()}
        for number, block in enumerate(blocks)
        for key, x in block.items()
    }
    if not copied:
        params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), params)
    start = time.process_time()
    layout = parity.match(model, params)
    return time.process_time() - start, tensors - len(layout.unpaired) // 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    sizes = (80,) if parser.parse_args().quick else (1000, 2000, 4000, 8000)
    torch.manual_seed(0)
    print("| twin | " + " | ".join(f"{size:,} tensors" for size in sizes) + " | paired |")
    print("|---" * (len(sizes) + 2) + "|")
    for label, (name, copied) in CASES.items():
        results = [measure(size, name, copied) for size in sizes]
        times = " | ".join(f"{seconds:.2f} s" for seconds, _ in results)
        print(f"| {label} | {times} | {results[-1][1] / sizes[-1]:.0%} |", flush=True)


if __name__ == "__main__":
    main()
