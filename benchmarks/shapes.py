"""The parameter shapes of the benchmarked models, as torch stores them."""

import math

Shapes = dict[str, tuple[int, ...]]


def gpt2(layers: int = 12, width: int = 768, vocabulary: int = 50_257) -> Shapes:
    shapes: Shapes = {"embed.tokens": (vocabulary, width), "embed.positions": (1024, width)}
    for layer in range(layers):
        for name, rows, cols in (("qkv", 3, 1), ("out", 1, 1), ("up", 4, 1), ("down", 1, 4)):
            shapes[f"h{layer}.{name}"] = (rows * width, cols * width)
            shapes[f"h{layer}.{name}_bias"] = (rows * width,)
        shapes |= {f"h{layer}.norm{index}": (width,) for index in range(4)}
    return shapes | {"final.norm0": (width,), "final.norm1": (width,)}


def modernbert(layers: int = 22, width: int = 768, vocabulary: int = 50_368) -> Shapes:
    shapes: Shapes = {"embed.tokens": (vocabulary, width), "embed.norm": (width,)}
    for layer in range(layers):
        for name, rows, cols in (("qkv", 3, 1), ("out", 1, 1), ("up", 3, 1), ("down", 1, 1.5)):
            shapes[f"h{layer}.{name}"] = (rows * width, int(cols * width))
        shapes |= {f"h{layer}.norm{index}": (width,) for index in range(2)}
    return shapes | {
        "head.dense": (width, width),
        "head.norm": (width,),
        "head.bias": (vocabulary,),
    }


def squares(side: int, count: int = 48) -> Shapes:
    return {f"h{index}.w": (side, side) for index in range(count)}


def small(tensors: int = 2000, width: int = 64) -> Shapes:
    kinds = [(width, width), (width,), (width // 2, width), (width,)]
    return {f"h{index // 4}.w{index % 4}": kinds[index % 4] for index in range(tensors)}


def is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and not name.startswith("embed")


def count(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def muon_flops(shapes: Shapes) -> float:
    """Of five iterations in their usual form."""
    sides = [sorted(shape) for name, shape in shapes.items() if is_matrix(name, shape)]
    return sum(5 * 2 * (2 * n * n * m + n**3) for n, m in sides)
