"""The cost of `optx.parity.match` on models with other names, and of `compare` on distilgpt2."""

import argparse
import hashlib
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
import torch
import transformers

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


class Gpt2(nn.Module):
    """A twin with automatic names, and three projections where torch has one."""

    config: Any

    @nn.compact
    def __call__(self, tokens: Any) -> Any:
        config, width = self.config, self.config.n_embd
        embed = nn.Embed(config.vocab_size, width)
        x = embed(tokens) + nn.Embed(config.n_positions, width)(np.arange(tokens.shape[1]))
        for _ in range(config.n_layer):
            attention = nn.MultiHeadAttention(config.n_head)
            x += attention(nn.LayerNorm(1e-5)(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(nn.LayerNorm(1e-5)(x))))
        return embed.attend(nn.LayerNorm(1e-5)(x))


def compare_distilgpt2(quick: bool) -> str:
    """The row for distilgpt2's sizes. Both sides hold values, so nothing is left out."""
    sizes: dict[str, Any] = {"n_embd": 24, "vocab_size": 50} if quick else {}
    config = transformers.GPT2Config(
        n_layer=1 if quick else 6, bos_token_id=0, eos_token_id=0, **sizes
    )
    model, twin = transformers.GPT2LMHeadModel(config), Gpt2(config)
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=(2, 16))
    variables = twin.init(jax.random.key(0), tokens)

    def in_torch(model: Any) -> Any:
        return model(torch.from_numpy(tokens), labels=torch.from_numpy(tokens)).loss

    def in_jax(variables: Any) -> Any:
        logits = jax.numpy.asarray(twin.apply(variables, tokens))[:, :-1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    start, cpu_start = time.perf_counter(), time.process_time()
    report = parity.compare(model, variables, loss=(in_torch, in_jax))
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    causes = ", ".join(dict.fromkeys(finding.cause for finding in report.findings)) or "none"
    return (
        f"| distilgpt2 | {seconds:.0f} s | {cpu_seconds:.0f} s | {peak / 1e9:.1f} GB | {causes} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    quick = parser.parse_args().quick
    sizes = (80,) if quick else (1000, 2000, 4000, 8000)
    torch.manual_seed(0)
    print("| compare | time | CPU time | peak memory | findings |\n|---|---|---|---|---|")
    print(compare_distilgpt2(quick), end="\n\n", flush=True)
    print("| twin | " + " | ".join(f"{size:,} tensors" for size in sizes) + " | paired |")
    print("|---" * (len(sizes) + 2) + "|")
    for label, (name, copied) in CASES.items():
        results = [measure(size, name, copied) for size in sizes]
        times = " | ".join(f"{seconds:.2f} s" for seconds, _ in results)
        print(f"| {label} | {times} | {results[-1][1] / sizes[-1]:.0%} |", flush=True)


if __name__ == "__main__":
    main()
