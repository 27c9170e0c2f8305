"""FSDP1, pipeline stages and ranks that disagree, on four processes."""

import copy
import dataclasses
import functools
import re
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullOptimStateDictConfig,
    FullyShardedDataParallel,
    ShardingStrategy,
    StateDictType,
    fully_shard,
)
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import optx
import optx_torch
from optx.spec.algorithms import registry
from optx_torch.parallel import shards
from parity_tests.support import torch_paths
from parity_tests.support.processes import run_ranks

RANKS = 4
RATE = optx.schedules.constant(0.1)
CURVE = optx.schedules.warmup_linear(0.1, total_steps=9)
MATRICES = optx.Ndim(min=2)
X = torch.linspace(-1, 2, 15, dtype=torch.float64).view(3, 5)


def recipe(algorithm, where=optx.Everything(), **options):  # noqa: B008
    groups = [optx.Group(algorithm, where=where, weight_decay=0.5), optx.Group(optx.SGD())]
    return optx.Recipe(groups, RATE, **options)


FLAT_RECIPES = {
    "rank rule": recipe(optx.AdamW(), decay=MATRICES),
    "muon": recipe(optx.Muon(), MATRICES),
    "statistic": recipe(optx.StableAdamW()),
    "clipping": recipe(optx.SGD(), clip_norm=0.1),
    "name rule": recipe(optx.AdamW(), decay=~optx.Key("bias")),
    "uniform": recipe(optx.AdamW()),
}
STAGED = recipe(optx.SGD(), clip_norm=0.1).with_layer_decay(0.5)
SHARDED = recipe(optx.Muon(), MATRICES, clip_norm=0.1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleDict({str(i): nn.Linear(5, 5).double() for i in range(RANKS)})

    def forward(self, x):
        return functools.reduce(lambda x, layer: layer(x).tanh(), self.layers.values(), x).sum()


def values(model):
    return {name: shards.full_tensor(p).detach().clone() for name, p in model.named_parameters()}


def stepped_alone(recipe, edit=lambda model: None):
    model = Model()
    optimizer, _ = optx_torch.build(recipe, model)
    model(X).backward()
    edit(model)
    optimizer.step()
    return values(model), optimizer.grad_norm


def under_fsdp1(recipe, build_first=False, norm_group=None, **options):
    model = Model()
    build = functools.partial(optx_torch.build, recipe, norm_group=norm_group)
    optimizer = build(model)[0] if build_first else None
    wrapped = FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)
    try:
        optimizer = optimizer or build(wrapped)[0]
        wrapped(X).backward()
        optimizer.step()
    except optx.OptxError as error:
        return str(error)
    with FullyShardedDataParallel.summon_full_params(wrapped):
        return values(model)


def resumed_under_fsdp1():
    """Most ranks have no piece of most parameters."""

    def start():
        model = Model()
        wrapped = FullyShardedDataParallel(
            model, device_id=torch.device("cpu"), use_orig_params=True
        )
        return wrapped, optx_torch.build(
            dataclasses.replace(FLAT_RECIPES["rank rule"], schedule=CURVE), wrapped
        )[0]

    def advance(wrapped, optimizer):
        for _ in range(2):
            wrapped(X).backward()
            optimizer.step()
            optimizer.zero_grad()
        with FullyShardedDataParallel.summon_full_params(wrapped):
            return values(wrapped)

    first, second = start(), start()
    halfway = advance(*first)
    for wrapped, _ in first, second:
        # Offloading from a CPU copies nothing, and FSDP1 then gathers all moments into one buffer.
        FullyShardedDataParallel.set_state_dict_type(
            wrapped,
            StateDictType.FULL_STATE_DICT,
            optim_state_dict_config=FullOptimStateDictConfig(offload_to_cpu=False),
        )
    saved = copy.deepcopy(FullyShardedDataParallel.optim_state_dict(*first))
    with FullyShardedDataParallel.summon_full_params(second[0]):
        for name, p in second[0].named_parameters():
            p.data.copy_(halfway[name])
    second[1].load_state_dict(FullyShardedDataParallel.optim_state_dict_to_load(*second, saved))
    ends = advance(*first), advance(*second)
    assert_same(
        *(FullyShardedDataParallel.optim_state_dict(*run)["state"] for run in (first, second))
    )
    return ends


def as_a_stage_without_a_group(seed, shard=lambda model: model):
    """The stages have the same names and shapes."""
    torch.manual_seed(seed)
    model = shard(nn.Linear(5, 5).double())
    optimizer, _ = optx_torch.build(FLAT_RECIPES["clipping"], model)
    before = values(model)
    model(X).sum().backward()
    with pytest.raises(optx.OptxError, match=r"trains other parameters.* norm_group"):
        optimizer.step()
    assert_same(values(model), before)


def with_a_forward_pass_before_the_step(mesh):
    """FSDP2 then leaves gathered copies in the model."""
    model = fully_shard(Model(), mesh=mesh)
    optimizer, _ = optx_torch.build(SHARDED, model)
    model(X).backward()
    with torch.no_grad():
        model(X)
    optimizer.state_dict()
    optimizer.step()
    model.reshard()
    return values(model)


def sharded_after_building(mesh):
    model = Model()
    optimizer, _ = optx_torch.build(SHARDED, model)
    fully_shard(model, mesh=mesh)(X).backward()
    optimizer.step()
    return values(model)


def experts_on_shards(mesh=None, placements=()):
    torch.manual_seed(0)
    model = nn.ParameterList(torch.randn(shape).double() for shape in [(6, 5, 7)] * 3 + [(3, 7, 5)])
    for index, p in enumerate(model if mesh else ()):
        model[index] = distribute_tensor(p.detach(), mesh, placements)
    optimizer, _ = optx_torch.build(SHARDED, model)
    for p in model:
        p.grad = shards.copy_like(torch.randn(p.shape, dtype=p.dtype), p)
    optimizer.step()
    return values(model)


def tie(model):
    model.layers["3"].weight = model.layers["0"].weight


def as_a_stage(rank, group, idle=None, tied=False):
    model = Model()
    if tied:
        tie(model)
    model(X).backward()
    model.layers = nn.ModuleDict({str(rank): model.layers[str(rank)]})
    optimizer, _ = optx_torch.build(STAGED, model, norm_group=group)
    if rank == idle:
        optimizer.zero_grad()
    optimizer.step()
    return values(model), optimizer.grad_norm


def lacking_a_gradient(rank, mesh, ranks_without):
    model = fully_shard(Model(), mesh=mesh)
    optimizer, _ = optx_torch.build(SHARDED, model)
    model(X).backward()
    model.layers["2"].bias.grad = None
    if rank in ranks_without:
        model.layers["1"].weight.grad = None
    optimizer.step()
    return values(model)


def muon_on_shards(shard, **options):
    """More matrices than ranks, with sides that the ranks do not divide."""
    torch.manual_seed(0)
    layers = [*(nn.Linear(6, 10) for _ in range(19)), nn.Linear(10, 6), nn.Linear(2, 2)]
    model = shard(nn.Sequential(*layers, nn.Conv2d(3, 5, 2)).double())
    optimizer, _ = optx_torch.build(SHARDED, model, **options)
    for _ in range(2):
        for p in model.parameters():
            p.grad = shards.copy_like(torch.randn(p.shape, dtype=p.dtype), p)
        optimizer.step()
    return values(model)


def as_a_false_replica(rank, mesh):
    torch.manual_seed(rank // 3)
    optimizer, _ = optx_torch.build(SHARDED, nn.Linear(5, 5), replica_group=mesh)
    with pytest.raises(optx.OptxError, match="rank 3 of replica_group has other weights"):
        optimizer.step()


class Centred(optx.Algorithm):
    def update(self, ops, g, state, p, h):
        return (g - ops.mean(g)) * ops.norm(p) / ops.rms(g), state


def with_norms_on_shards(path, shard):
    """Some ranks have empty shards, so in one step they take another path than the rest."""
    torch.manual_seed(0)
    model = shard(nn.Sequential(*(nn.Linear(7, n) for n in (9, 9, 2, 1))).double())
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(registry.ALGORITHMS, "Centred", Centred)
        torch_paths.take(path, patch)
        optimizer, _ = optx_torch.build(recipe(Centred(), MATRICES, clip_norm=0.1), model)
        for p in model.parameters():
            p.grad = shards.copy_like(torch.randn(p.shape, dtype=p.dtype), p)
        optimizer.step()
    return values(model)


def placed(mesh, *placements):
    def shard(model):
        for layer in model:
            layer.weight = nn.Parameter(distribute_tensor(layer.weight.detach(), mesh, placements))
        return model

    return shard


def with_tensor_parallelism(mesh):
    def shard(model):
        plan = {str(i): ColwiseParallel() if i % 3 else RowwiseParallel() for i in range(20)}
        parallelize_module(model, mesh["shard"], plan)
        return fully_shard(model, mesh=mesh["replicate"])

    return shard


def work(rank, folder):
    mesh, results = init_device_mesh("cpu", (RANKS,)), {}
    for name, flat in FLAT_RECIPES.items():
        results["original", name] = under_fsdp1(flat, use_orig_params=True)
        results["flat", name] = under_fsdp1(flat, use_orig_params=False)
        results["built first", name] = under_fsdp1(flat, build_first=True, use_orig_params=True)
        results["unsharded", name] = under_fsdp1(
            flat, use_orig_params=True, sharding_strategy=ShardingStrategy.NO_SHARD
        )
    results["flat and built first"] = under_fsdp1(FLAT_RECIPES["uniform"], build_first=True)
    results["norm group"] = under_fsdp1(FLAT_RECIPES["clipping"], norm_group=mesh)
    results["resumed"] = resumed_under_fsdp1()
    results["changing"] = with_a_forward_pass_before_the_step(mesh), sharded_after_building(mesh)
    results["stage"] = as_a_stage(rank, dist.group.WORLD)
    results["tied stages"] = as_a_stage(rank, mesh, tied=True)
    results["idle stage"] = as_a_stage(rank, mesh, idle=2)
    results["lacking"] = lacking_a_gradient(rank, mesh, ranks_without=[0])
    replicated = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    results["lacking in both replicas"] = lacking_a_gradient(rank, replicated, ranks_without=[0, 2])
    results["muon"] = [
        muon_on_shards(shard)
        for shard in (
            placed(mesh, Shard(0)),
            placed(mesh, Shard(1)),
            placed(mesh, Replicate()),
            placed(replicated, Shard(1), Replicate()),
            placed(replicated, Shard(0), Shard(0)),
            placed(replicated, Shard(1), Shard(0)),
            with_tensor_parallelism(replicated),
        )
    ]
    results["muon"].append(muon_on_shards(lambda model: model, replica_group=mesh))
    as_a_false_replica(rank, mesh)
    results["own rules"] = [
        with_norms_on_shards(path, placed(replicated, *placements))
        for path in torch_paths.PATHS
        for placements in ((Shard(0), Shard(0)), (Replicate(), Shard(1)))
    ]
    results["experts"] = [
        *(experts_on_shards(mesh, [Shard(axis)]) for axis in range(3)),
        experts_on_shards(replicated, [Shard(0), Shard(2)]),
        experts_on_shards(replicated, [Replicate(), Shard(0)]),
    ]
    if rank == 1:  # It waits in vain for the others to step such an optimizer, and goes on.
        results["one rank alone"] = stepped_alone(SHARDED)[0]
    dist.barrier()
    as_a_stage_without_a_group(rank)
    as_a_stage_without_a_group(rank // 2, functools.partial(fully_shard, mesh=replicated["shard"]))
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_ranks(__name__, RANKS, tmp_path_factory.mktemp("ranks"))


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-12)


def check_fsdp1(result):
    whole_tensors = {
        "muon": "FSDP1 flattens layers.0.weight.* Muon needs each tensor whole",
        "statistic": "StableAdamW needs each tensor whole",
    }
    rules = "FSDP1 flattens layers.0.* rules then decide otherwise"
    refusals = {
        "original": whole_tensors,
        "flat": whole_tensors | {"rank rule": rules, "name rule": rules},
        "built first": whole_tensors | {"clipping": "would clip each piece by its own norm"},
        "unsharded": {},
    }
    for way, refused in refusals.items():
        for name, flat in FLAT_RECIPES.items():
            if name in refused:
                assert re.search(refused[name], str(result[way, name])), (way, name)
            else:
                assert_same(result[way, name], stepped_alone(flat)[0])
    assert_same(result["flat and built first"], stepped_alone(FLAT_RECIPES["uniform"])[0])
    assert_same(*result["resumed"])
    assert_same(result["norm group"], stepped_alone(FLAT_RECIPES["clipping"])[0])


def check_stages(results):
    edits = {"stage": lambda model: None, "idle stage": lambda model: model.layers["2"].zero_grad()}
    for case, edit in edits.items():
        expected, norm = stepped_alone(STAGED, edit)
        assert_same({k: x for result in results for k, x in result[case][0].items()}, expected)
        assert [result[case][1].item() for result in results] == pytest.approx(
            [float(norm)] * RANKS
        )


def check_tied_stages(results):
    tie(model := Model())
    model(X).backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()
    assert [result["tied stages"][1].item() for result in results] == pytest.approx([norm] * RANKS)


def check_lacking_gradients(result):
    for case, rows in {"lacking": 2, "lacking in both replicas": 3}.items():

        def edit(model, rows=rows):
            model.layers["2"].bias.grad = None
            model.layers["1"].weight.grad[:rows] = 0

        assert_same(result[case], stepped_alone(SHARDED, edit)[0])


@pytest.mark.slow
def test_four_ranks_take_one_processs_step_or_all_refuse(results):
    check_stages(results)
    check_tied_stages(results)
    assert_same(results[1]["one rank alone"], stepped_alone(SHARDED)[0])
    for result in results:
        for changed in result["changing"]:
            assert_same(changed, stepped_alone(SHARDED)[0])
        for sharded in result["experts"]:
            assert_same(sharded, experts_on_shards())
        for sharded in result["own rules"]:
            assert_same(sharded, with_norms_on_shards("host", lambda model: model))
        check_fsdp1(result)
        check_lacking_gradients(result)
        for sharded in result["muon"]:
            assert_same(sharded, muon_on_shards(lambda model: model))


def test_offloaded_shards_communicate_on_the_device_of_their_mesh(monkeypatch):
    class Offloaded:
        def __init__(self, kind):
            self.device = torch.device(kind)

        def to(self, device):
            return Offloaded(device)

    sent = []
    monkeypatch.setattr(dist, "all_reduce", lambda x, group: sent.append(x.device.type))
    mesh = SimpleNamespace(device_type="cuda", get_group=lambda dim: None)
    assert shards.total(Offloaded("cpu"), (mesh, (Shard(0),))).device.type == "cpu"
    assert sent == ["cuda"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("algorithm", [optx.Muon(), optx.StableAdamW(), optx.Adafactor()])
def test_fsdp2_with_cpu_offload_on_a_gpu(algorithm, tmp_path):
    offloaded = recipe(algorithm, MATRICES, clip_norm=0.1)
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = fully_shard(Model(), offload_policy=dist.fsdp.CPUOffloadPolicy())
        optimizer, _ = optx_torch.build(offloaded, model)
        model(X.cuda()).backward()
        optimizer.step()
        assert_same(values(model), stepped_alone(offloaded)[0])
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("name", ["norm_group", "replica_group"])
def test_a_group_must_be_a_process_group(name):
    with pytest.raises(optx.OptxError, match=name):
        optx_torch.build(STAGED, Model(), **{name: [0, 1]})
