"""Step time, memory and compile time of ours beside each peer. It prints Markdown tables."""

import argparse
import functools
import gc
import itertools
import statistics
from collections.abc import Callable, Sequence

import jax
import torch

import optx
from benchmarks import jax_steps, profiles, shapes, torch_steps
from benchmarks.recipes import ALGORITHMS, NEWER
from benchmarks.shapes import Shapes
from benchmarks.timing import Contender, race

SIDES = {
    "torch": torch_steps.contenders,
    "JAX": jax_steps.contenders,
}
DTYPES = ("float32", "bfloat16")
PROFILERS = {"torch": profiles.of_torch, "JAX": profiles.of_jax}
TARGET_MODELS = {
    "5M": shapes.squares(324),
    "42M": shapes.gpt2(5, vocabulary=8192),
    "GPT-2": shapes.gpt2(),
}
TARGETS = [
    *(
        (algorithm, model, dtype, target)
        for algorithm, dtype, target in (
            ("AdamW, unclipped", "float32", 1.15),
            ("Lion, unclipped", "float32", 1.0),
            ("own rule, unclipped", "float32", 1.3),
            ("AdamW, unclipped", "bfloat16", 1.7),
        )
        for model in ("42M", "GPT-2")
    ),
    ("StableAdamW", "5M", "float32", 0.8),
]


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


def models(side: str, algorithm: str, options: argparse.Namespace) -> dict[str, Shapes]:
    if options.quick:
        return {"tiny": shapes.gpt2(1, 32, 100)}
    found = {"1M": shapes.squares(144), "6M": shapes.squares(352)}
    if algorithm == "Muon" and torch_steps.DEVICE == "cpu":  # It takes a second for each layer.
        found |= {
            "GPT-2": shapes.gpt2(2, vocabulary=4608),
            "ModernBERT": shapes.modernbert(2, vocabulary=4608),
        }
    else:
        found |= {"GPT-2": shapes.gpt2(), "ModernBERT": shapes.modernbert()}
    # XLA's CPU backend takes from one to many minutes to compile a step of 2,000 leaves.
    tensors = options.tensors or (200 if (side, jax.default_backend()) == ("JAX", "cpu") else 2000)
    return found | {"many small": shapes.small(tensors)}


def measure(contenders: Sequence[Contender], budget: float) -> tuple[Contender, Contender]:
    """Ours, and the fastest peer."""
    for contender, seconds in zip(
        contenders, race([c.step for c in contenders], budget), strict=True
    ):
        contender.seconds = seconds
    return contenders[0], min(contenders[1:], key=lambda contender: contender.median)


def timed(contender: Contender) -> str:
    return f"{contender.median * 1e3:,.1f} ±{contender.spread:.0%}"


def is_chosen(
    options: argparse.Namespace, side: str, algorithm: str, model: str, dtype: str
) -> bool:
    chosen = {side: options.side, algorithm: options.algorithm, dtype: options.dtype}
    is_model = not options.model or any(word in model for word in options.model)
    return is_model and all(value in (values or [value]) for value, values in chosen.items())


def profile_rows(side: str, contenders: Sequence[Contender]) -> None:
    for contender in contenders:
        profile = PROFILERS[side](contender.step, min(len(contender.seconds), 5))
        row("", "", "", f"{contender.name}, ms: {profiles.summary(profile)}")


def step_table(options: argparse.Namespace) -> None:
    bandwidth, throughput = torch_steps.machine()
    print(
        f"\nA copy moves {bandwidth / 1e9:.1f} GB/s; a product does {throughput / 1e9:.0f} GFLOP/s."
    )
    header(
        "step",
        "model",
        "dtype",
        "ours, ms",
        "peer",
        "its ms",
        "ratio",
        "of the machine",
        "extra memory",
        "state",
        "compile, s",
    )
    ratios: dict[tuple[str, str], dict[str, list[str]]] = {}
    for side in options.side or SIDES:
        for number, algorithm in enumerate(options.algorithm or ALGORITHMS):
            dtypes = [DTYPES[number % 2]] if options.quick else DTYPES
            for model, own in models(side, algorithm, options).items():
                for dtype in options.dtype or dtypes:
                    if not is_chosen(options, side, algorithm, model, dtype):
                        continue
                    ours, peer = measure(
                        SIDES[side](algorithm, own, dtype), 0 if options.quick else options.seconds
                    )
                    copy = shapes.count(own) * jax.numpy.dtype(dtype).itemsize
                    ideal = (
                        shapes.muon_flops(own) / throughput
                        if algorithm == "Muon"
                        else 7 * copy / bandwidth
                    )
                    ratio = f"{ours.median / peer.median:.2f}"
                    cells = ratios.setdefault((f"{side} {algorithm}", peer.name.split(" (")[0]), {})
                    cells.setdefault(model, []).append(ratio)
                    row(
                        f"{side} {algorithm}",
                        model,
                        dtype,
                        timed(ours),
                        peer.name,
                        timed(peer),
                        f"**{ratio}**",
                        f"{ideal / ours.median:.0%}",
                        f"{ours.extra_bytes() / copy:.2f}",
                        f"{ours.state_bytes() / peer.state_bytes():.2f}",
                        f"{ours.compile_seconds:.1f} / {peer.compile_seconds:.1f}"
                        if side == "JAX"
                        else "",
                    )
                    if options.profile:
                        profile_rows(side, [ours, peer])
                    del ours, peer
                    gc.collect()
    header("step", "peer", *next(iter(ratios.values()), ()))
    for names, cells in ratios.items():
        row(*names, *map(" / ".join, cells.values()))


def target_table(options: argparse.Namespace) -> None:
    """The torch rows that have a target, each against the peer that the target names."""
    header("torch step", "model", "dtype", "ours, ms", "peer", "its ms", "ratio", "target")
    for algorithm, model, dtype, target in TARGETS:
        if not is_chosen(options, "torch", algorithm, model, dtype):
            continue
        own = shapes.gpt2(1, 32, 100) if options.quick else TARGET_MODELS[model]
        contenders = torch_steps.contenders(algorithm, own, dtype)
        ours, peer = measure(contenders, 0 if options.quick else options.seconds)
        ratio = f"**{ours.median / peer.median:.2f}**"
        row(algorithm, model, dtype, timed(ours), peer.name, timed(peer), ratio, target)
        if options.profile:
            profile_rows("torch", [ours, peer])
        del contenders, ours, peer
        gc.collect()


def original_table(options: argparse.Namespace) -> None:
    """The newer algorithms beside their originals. Of SOAP's steps, ten are timed together."""
    header("step", "model", "ours, ms", "original", "its ms", "ratio")
    for side, algorithm in itertools.product(SIDES, NEWER):
        # On a CPU, these two take minutes for matrices as long as a vocabulary.
        is_slow = algorithm in ("NorMuon", "SOAP") and torch_steps.DEVICE == "cpu"
        large = {"24M": shapes.squares(704)} if is_slow else {"42M": TARGET_MODELS["42M"]}
        own = {"6M": shapes.squares(352)} | large
        for model, sizes in ({"tiny": shapes.gpt2(1, 32, 100)} if options.quick else own).items():
            has_original = side == "torch" or algorithm in ("RMSprop", "AdEMAMix", "schedule-free")
            if not has_original or not is_chosen(options, side, algorithm, model, "float32"):
                continue
            contenders = SIDES[side](algorithm, sizes, "float32")
            for each in contenders if algorithm == "SOAP" else ():
                each.step = functools.partial(_repeat, each.step, optx.SOAP.precondition_every)
            ours, peer = measure(contenders, 0 if options.quick else options.seconds)
            ratio = f"**{ours.median / peer.median:.2f}**"
            row(f"{side} {algorithm}", model, timed(ours), peer.name, timed(peer), ratio)
            if options.profile:
                profile_rows(side, [ours, peer])
            del contenders, ours, peer
            gc.collect()


def _repeat(step: Callable[[], object], times: int) -> None:
    for _ in range(times):
        step()


def one_of_each_reach(options: argparse.Namespace) -> Sequence[str]:
    """An elementwise algorithm, one with means, and Muon, unless the options choose."""
    chosen: list[str] | None = options.algorithm
    return chosen or (["Muon"] if options.quick else ["AdamW", "StableAdamW", "Muon"])


def compile_table(options: argparse.Namespace) -> None:
    layers = 1 if options.quick else 48
    header(f"JAX, {layers} unrolled layers", "ours, s", "peer", "its s", "ratio")
    own = shapes.gpt2(layers)
    for algorithm in one_of_each_reach(options):
        pair = jax_steps.transformations(algorithm, own, "float32")
        rounds = [
            [jax_steps.compile_step(tx, own, "float32")[1] for tx in pair.values()]
            for _ in range(options.compiles)
        ]
        ours, peer = map(statistics.median, zip(*rounds, strict=True))
        row(algorithm, f"{ours:.1f}", list(pair)[1], f"{peer:.1f}", f"**{ours / peer:.2f}**")


def scaling_table(options: argparse.Namespace) -> None:
    header("step", "10 × the tensors", "10 × the parameters")
    tensors, rows = (4, 64) if options.quick else (40, 16_384)
    for side in options.side or SIDES:
        for algorithm in one_of_each_reach(options):
            # Only one side grows, since Muon's work is in proportion to a matrix's long side.
            length, width = (rows, 64) if algorithm == "Muon" else (rows, 256)
            pairs: list[list[Shapes]] = [
                [shapes.small(n) for n in (tensors, 10 * tensors)],
                [
                    {f"h.w{i}": (n, width) for i in range(4)} | {"h.bias": (width,)}
                    for n in (length, 10 * length)
                ],
            ]
            ratios = []
            for pair in pairs:
                steps = [
                    SIDES[side](algorithm, own, "float32", peers=False)[0].step for own in pair
                ]
                less, more = map(statistics.median, race(steps, 0 if options.quick else 2))
                ratios.append(f"{more / less:.1f}")
            row(f"{side} {algorithm}", *ratios)


TABLES = {
    "targets": target_table,
    "steps": step_table,
    "originals": original_table,
    "compile": compile_table,
    "scaling": scaling_table,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny shapes: it shows that all runs")
    parser.add_argument("--table", action="append", choices=TABLES)
    parser.add_argument("--side", action="append", choices=SIDES)
    parser.add_argument("--algorithm", action="append", choices=ALGORITHMS | NEWER)
    parser.add_argument("--dtype", action="append", choices=DTYPES)
    parser.add_argument("--model", action="append", help="a part of the model's name")
    parser.add_argument("--tensors", type=int, help="how many the model of small tensors has")
    parser.add_argument("--seconds", type=float, default=3, help="of timing, for each row")
    parser.add_argument("--profile", action="store_true", help="each row's slowest operations")
    parser.add_argument("--compiles", type=int, default=1, help="rounds of the compile table")
    options = parser.parse_args()
    print(
        f"torch {torch.__version__} on {torch_steps.DEVICE}, "
        f"JAX {jax.__version__} on {jax.default_backend()}"
    )
    for table in options.table or TABLES:
        TABLES[table](options)


if __name__ == "__main__":
    main()
