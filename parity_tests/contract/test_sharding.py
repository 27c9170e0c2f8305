"""Sharded equals unsharded: 8 simulated JAX devices, and 2 torch processes over loopback."""

import jax
import numpy as np
import optax
import pytest
import torch
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optx
from parity_tests.support import contract
from parity_tests.support import distributed_worker as worker
from parity_tests.support.processes import run_ranks
from parity_tests.support.twins import REGISTERED, recipe_for, registered

LEAVES = {
    "embed/embedding": ((6, 8), P(None, "y")),
    "blocks/q/kernel": ((2, 8, 4, 2), P("x", None, "y", None)),
    "blocks/k/kernel": ((2, 8, 2, 2), P(None, "y", None, "x")),
    "blocks/up/kernel": ((2, 8, 24), P(None, None, ("x", "y"))),
    "blocks/up/bias": ((2, 24), P("x", "y")),
    "head/kernel": ((8, 5), P("y", None)),
}
LAYOUT = optx.Layout(
    stacked={"blocks": 0}, axes={r"[qk]\.weight": "i h d -> (h d) i"}, fused={"qk": ("q", "k")}
)


def arrays(seed):
    rng = np.random.default_rng(seed)
    return {path: rng.normal(size=shape) for path, (shape, _) in LEAVES.items()}


def run(tx, place):
    @jax.jit
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = place(arrays(0))
    states = [tx.init(params), jax.jit(tx.init)(params)]
    for seed in (1, 2, 3):
        params, state = step(params, states[-1], place(arrays(seed)))
        states.append(state)
    return params, states


def slots_of(state):
    trees = state[4:] if isinstance(state, optx.RecipeState) else state.slots.values()
    return [tree for tree in trees if tree is not None]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "axes"),
    [
        *(
            (name, (AxisType.Auto, AxisType.Explicit)[i % 2])
            for i, name in enumerate(registered(2))
        ),
        # Muon alone moves its matrices between devices, and in another way on each kind of axis.
        ("summed Muon", AxisType.Auto),
        ("summed Muon", AxisType.Explicit),
    ],
    ids=str,
)
def test_jax_meshes(name, axes, x64):
    recipe = recipe_for(REGISTERED[name])
    frozen_layer = optx.Group(optx.Frozen(), where=optx.Name(r"blocks\.0\.up\.bias"))
    recipe = optx.Recipe(
        [frozen_layer, *recipe.groups], recipe.schedule, decay=recipe.decay, clip_norm=1
    )
    tx = optx.build(recipe, layout=LAYOUT)
    expected, _ = run(tx, jax.device_put)
    mesh = jax.make_mesh((2, 4), ("x", "y"), axis_types=(axes, axes), devices=jax.devices("cpu"))
    shardings = {path: NamedSharding(mesh, spec) for path, (_, spec) in LEAVES.items()}
    with jax.set_mesh(mesh):
        got, states = run(tx, lambda tree: jax.device_put(tree, shardings))
    for path, start in arrays(0).items():
        changes = (np.asarray(x[path]) - start for x in (got, expected))
        assert contract.update_error(*changes, start, steps=3, eps=2**-52) <= contract.FLOAT64
        slots = [tree for state in states for tree in slots_of(state)]
        held = jax.tree.leaves([got[path], *(tree[path] for tree in slots)])
        for x in (x for x in held if x.shape == start.shape):
            assert x.sharding.is_equivalent_to(shardings[path], x.ndim), path


def test_muon_on_explicit_axes_outside_a_mesh_context():
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    tx, rng = optx.muon(0.1, weight_decay=0), np.random.default_rng(0)
    params = {name: rng.normal(size=(4, 6)).astype("float32") for name in "abcde"}
    sharded = jax.device_put(params, NamedSharding(mesh, P("x")))
    got, expected = (jax.jit(tx.update)(p, tx.init(p), p)[0] for p in (sharded, params))
    for name in params:
        np.testing.assert_allclose(got[name], expected[name], atol=1e-5)


@pytest.mark.slow
def test_ddp_and_fsdp2(tmp_path):
    ranks = run_ranks(worker.__name__, 2, tmp_path, timeout=240)
    results = [item for rank in ranks for item in rank.items()]
    assert len(results) == 2 * len(worker.CASES)
    for (engine, name, dtype), result in results:
        assert result["sharded_alike"]
        assert all(map(torch.equal, result["straight"], result["resumed"])), (engine, name)
        dtype = getattr(torch, dtype.removeprefix("torch."))
        model, *steppers = worker.start(name, lambda model: model, dtype)
        assert sorted(result["names"]) == sorted(dict(model.named_parameters()))
        worker.advance(model, *steppers, range(worker.STEPS), slice(None))
        narrow = contract.BFLOAT16 if name.startswith("muon") else contract.FLOAT32
        starts = worker.make_model(dtype).requires_grad_(False).parameters()
        for got, p, start in zip(result["straight"], model.parameters(), starts, strict=True):
            eps = torch.finfo(dtype).eps
            error = contract.update_error(got - start, p.detach() - start, start, steps=4, eps=eps)
            wide = contract.SOAP_FLOAT64 if name.startswith("SOAP") else contract.FLOAT64
            assert error <= (wide if dtype == torch.float64 else narrow), (engine, name)
