"""What a step asks of an accelerator, counted on `meta` tensors: operations, work and buffers."""

import collections
import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import optx
import optx_torch
from benchmarks.shapes import gpt2


class Census(TorchDispatchMode):
    """Counts every operation, views too, and a `_foreach` as CUDA would run it."""

    def __init__(self):
        super().__init__()
        self.calls, self.largest, self.products = collections.Counter(), 0, collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        lists = [x for x in args if isinstance(x, list | tuple) and x and torch.is_tensor(x[0])]
        name, count = func._schema.name, 1
        if "_foreach" in name:
            layouts = {tuple((x.shape, x.stride()) for x in xs) for xs in lists}
            if len(layouts) > 1 or len({x.dtype for xs in lists for x in xs}) > 1:
                count = len(lists[0])
        self.calls[name] += count
        result = func(*args, **(kwargs or {}))
        for x in filter(torch.is_tensor, tree_leaves(result)):
            self.largest = max(self.largest, x.numel())
        if name == "aten::bmm":
            self.products[args[0].shape[1:]] += len(args[0])
        return result


def second_step(recipe, tensors):
    model = nn.Module()
    for name, x in tensors.items():
        layer, _, key = name.partition(".")
        if not hasattr(model, layer):
            model.add_module(layer, nn.Module())
        getattr(model, layer).register_parameter(key, p := nn.Parameter(x))
        p.grad = torch.empty_like(x)
    optimizer, _ = optx_torch.build(recipe, model)
    optimizer.step()
    with Census() as census:
        optimizer.step()
    return census


def recipe_of(algorithm, **options):
    where = optx.Ndim(min=2) & ~optx.Name("embed") if algorithm.min_ndim else optx.Everything()
    groups = [optx.Group(algorithm, where=where, weight_decay=0.1), optx.Group(optx.AdamW())]
    rate = optx.schedules.constant(0.1)
    return optx.Recipe(groups, rate, decay=optx.Ndim(min=2), clip_norm=1.0, **options)


LIMITS = {
    **dict.fromkeys((optx.AdamW(), optx.AdamW(nesterov=True), optx.SGD(0.9), optx.Lion()), 200),
    **dict.fromkeys((optx.StableAdamW(), optx.AdamWScale(), optx.Lamb(), optx.Adafactor()), 300),
    optx.AlgoPerfNAdamW(): 200,
    optx.Muon(): 400,
}


@pytest.mark.parametrize(
    ("dtype", "state_dtype"), [("float32", None), ("bfloat16", None), ("bfloat16", "bfloat16")]
)
@pytest.mark.parametrize("algorithm", LIMITS, ids=str)
def test_a_step_on_gpt2_small_is_few_operations(algorithm, dtype, state_dtype):
    dtype = getattr(torch, dtype)
    tensors = {
        name: torch.empty(shape, dtype=dtype, device="meta") for name, shape in gpt2().items()
    }
    assert len(tensors) == 148
    census = second_step(recipe_of(algorithm, kahan=True, state_dtype=state_dtype), tensors)
    # Adafactor works shape by shape, and with casts that is over its kind's 300.
    limit = 400 if (algorithm, dtype) == (optx.Adafactor(), torch.bfloat16) else LIMITS[algorithm]
    # Rounding without bias takes 12 operations for each of the 11 runs of equal shapes.
    limit += 12 * 11 * (state_dtype == "bfloat16")
    assert census.calls.total() <= limit, census.calls


AXES = itertools.count()


def on_rank(rank, mesh_shape, placements, shapes, recipe):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=math.prod(mesh_shape))
    try:
        # New names, or DTensor's caches would hand back an equal mesh whose groups are gone.
        names = tuple(f"axis{next(AXES)}" for _ in mesh_shape)
        mesh, tensors = init_device_mesh("cpu", mesh_shape, mesh_dim_names=names), {}
        for name, shape in shapes.items():
            local = list(shape)
            for size, placement in zip(mesh_shape, placements, strict=True):
                if placement.is_shard():
                    local[placement.dim] //= size
            part = torch.empty(local, device="meta")
            tensors[name] = DTensor.from_local(part, mesh, placements)
        return second_step(recipe, tensors)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("mesh_shape", "placements"),
    [
        ((8,), [Shard(0)]),
        ((64,), [Shard(1)]),
        ((8, 8), [Replicate(), Shard(0)]),
        ((4, 2), [Shard(0), Shard(1)]),
    ],
)
def test_each_rank_orthogonalises_its_share_in_small_buffers(mesh_shape, placements):
    counts = {(4096, 7168): 16, (128, 256): 70}
    shapes = {f"h_{i}.w{s[0]}": s for s, count in counts.items() for i in range(count)}
    recipe, ranks = recipe_of(optx.Muon()).with_layer_decay(0.9), math.prod(mesh_shape)
    for rank in (0, 5, ranks - 1):
        census = on_rank(rank, mesh_shape, placements, shapes, recipe)
        for shape, count in counts.items():
            matrices = census.products[shape] / 5  # One Gram matrix for each iteration.
            assert count // ranks <= matrices <= math.ceil(count / ranks)
        assert census.largest <= 4 * 4096 * 7168
    small = {name: shape for name, shape in shapes.items() if shape == (128, 256)}
    assert on_rank(0, mesh_shape, placements, small, recipe).largest <= 4 * 128 * 256
