"""What a step asks of an accelerator, counted on `meta` tensors: operations, work and buffers."""

import collections
import contextlib
import itertools
import math
from dataclasses import replace
from types import SimpleNamespace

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
from examples.normuon import NorMuon
from optx_torch.parallel import ranks
from optx_torch.parallel.owners import Owners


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
            dtypes = [{x.dtype for x in xs} for xs in lists]
            # Only the copy has a kernel from one dtype to another.
            kinds = dtypes if name == "aten::_foreach_copy_" else [set().union(*dtypes)]
            if len(layouts) > 1 or max(map(len, kinds)) > 1:
                count = len(lists[0])
        self.calls[name] += count
        result = func(*args, **(kwargs or {}))
        for x in filter(torch.is_tensor, tree_leaves(result)):
            self.largest = max(self.largest, x.numel())
        if name == "aten::bmm":
            self.products[args[0].shape[1:]] += len(args[0])
        return result


def second_step(recipe, tensors, **options):
    model = nn.Module()
    for name, x in tensors.items():
        layer, _, key = name.partition(".")
        if not hasattr(model, layer):
            model.add_module(layer, nn.Module())
        getattr(model, layer).register_parameter(key, p := nn.Parameter(x))
        p.grad = torch.empty_like(x)
    optimizer, _ = optx_torch.build(recipe, model, **options)
    optimizer.step()
    with Census() as census:
        optimizer.step()
    return census


def recipe_of(algorithm, **options):
    where = optx.Ndim(min=2) & ~optx.Name("embed") if algorithm.min_ndim else optx.Everything()
    groups = [optx.Group(algorithm, where=where, weight_decay=0.1), optx.Group(optx.AdamW())]
    rate = optx.schedules.constant(0.1)
    return optx.Recipe(groups, rate, decay=optx.Ndim(min=2), clip_norm=1.0, **options)


DTYPES = [("float32", None), ("bfloat16", None), ("bfloat16", "bfloat16")]
LIMITS = {
    optx.AdamW(): (19, 114, 142),
    optx.SGD(0.9): (35, 127, 155),
    optx.Lion(): (40, 132, 160),
    optx.AdamW(nesterov=True): (60, 152, 180),
    optx.AlgoPerfNAdamW(): (60, 152, 180),
    optx.AdamWScale(): (141, 233, 261),
    optx.Muon(): (163, 245, 266),
    optx.Lamb(): (171, 263, 291),
    optx.StableAdamW(): (176, 268, 296),
    optx.Adafactor(): (248, 347, 395),
}
"""For each of `DTYPES`, what a path written by hand for the algorithm took."""


def operations(algorithm, shapes, dtype, state_dtype):
    dtype = getattr(torch, dtype)
    tensors = {name: torch.empty(x, dtype=dtype, device="meta") for name, x in shapes.items()}
    return second_step(recipe_of(algorithm, kahan=True, state_dtype=state_dtype), tensors).calls


@pytest.mark.slow
@pytest.mark.parametrize("dtypes", DTYPES, ids=str)
@pytest.mark.parametrize("algorithm", LIMITS, ids=str)
def test_a_step_on_gpt2_small_is_few_operations(algorithm, dtypes):
    calls = operations(algorithm, gpt2(), *dtypes)
    assert calls.total() <= LIMITS[algorithm][DTYPES.index(dtypes)], calls


@pytest.mark.slow
@pytest.mark.parametrize("dtypes", DTYPES[::2], ids=str)
@pytest.mark.parametrize("algorithm", [*LIMITS, NorMuon()], ids=str)
def test_operations_do_not_grow_with_the_tensors_of_one_shape(algorithm, dtypes):
    few, many = (operations(algorithm, gpt2(layers, 128, 500), *dtypes) for layers in (2, 5))
    assert few == many


AXES = itertools.count()


def on_rank(rank, mesh_shape, placements, shapes, recipe):
    with fake_processes(rank, math.prod(mesh_shape)):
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


@pytest.mark.slow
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
    recipe, world = recipe_of(optx.Muon()).with_layer_decay(0.9), math.prod(mesh_shape)
    for rank in (0, 5, world - 1):
        census = on_rank(rank, mesh_shape, placements, shapes, recipe)
        for shape, count in counts.items():
            matrices = census.products[shape] / 5  # One Gram matrix for each iteration.
            assert count // world <= matrices <= math.ceil(count / world)
        assert census.largest <= 4 * 4096 * 7168
    small = {name: shape for name, shape in shapes.items() if shape == (128, 256)}
    assert on_rank(0, mesh_shape, placements, small, recipe).largest <= 4 * 128 * 256


def test_ones_own_rule_with_norms_runs_on_shards_without_gathering(register):
    @register
    class Trust(optx.Algorithm):
        def update(self, ops, g, state, p, h):
            return g * ops.norm(p) / ops.norm(g), state

    shapes = {f"h_{i}.w": (64, 32) for i in range(6)}
    census = on_rank(1, (8,), [Shard(0)], shapes, recipe_of(Trust()))
    assert {name for name in census.calls if "c10d" in name} == {"c10d::allreduce_"}
    assert census.largest <= 6 * 8 * 32


@contextlib.contextmanager
def fake_processes(rank=0, count=4):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=count)
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()


def test_replicas_share_out_muons_matrices(monkeypatch):
    monkeypatch.setattr(ranks, "refuse_false_replicas", lambda held, group: None)  # It needs peers.
    shares = []
    for rank in range(4):
        tensors = {f"h_{i}.w": torch.empty(128, 256, device="meta") for i in range(10)}
        with fake_processes(rank) as group:
            census = second_step(recipe_of(optx.Muon()), tensors, replica_group=group)
        shares.append(census.products[128, 256] / 5)
    assert shares == [3, 3, 2, 2]


def test_offloaded_shards_get_the_full_products_of_the_device_that_they_are_sent_to(monkeypatch):
    sent = []

    def run(owners, work, parts, turn, dtype):  # There is no GPU to send them to.
        sent.append((owners.device.type, dtype))
        return [part.clone() for part in parts]

    monkeypatch.setattr(Owners, "run", run)
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision="tf32"))
    with fake_processes(count=1):
        mesh = init_device_mesh("cpu", (1,), mesh_dim_names=(f"axis{next(AXES)}",))
        model = nn.ParameterList([DTensor.from_local(torch.ones(16, 40), mesh, [Shard(0)])])
        optimizer, _ = optx_torch.build(recipe_of(optx.Muon()), model)
        on_gpu = replace(Owners.of_shards(model[0]), device=torch.device("cuda"))
        monkeypatch.setattr(Owners, "of_shards", lambda like: on_gpu)
        optimizer.step()
    assert sent == [("cuda", torch.float64)]  # float64 products ignore TF32.


def test_the_norm_of_offloaded_gradients_is_reduced_where_the_group_can_send(monkeypatch):
    class Sent(Exception):
        pass

    def all_reduce(x, group):
        raise Sent(x.device.type)

    # `meta` stands for the GPU, the only device that NCCL can send from.
    monkeypatch.setattr(dist, "get_backend_config", lambda group: "meta:nccl")
    monkeypatch.setattr(dist, "all_reduce", all_reduce)
    with fake_processes() as group, pytest.raises(Sent, match="meta"):
        monkeypatch.setattr(
            ranks, "tied_copies", lambda held, group: frozenset()
        )  # It needs peers.
        optx_torch.build(recipe_of(optx.AdamW()), nn.Linear(3, 3), norm_group=group)[0].step()
