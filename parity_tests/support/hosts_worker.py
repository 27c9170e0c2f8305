"""One of two JAX processes whose arrays span both. `test_hosts.py` starts them."""

import sys

import jax
import numpy as np
import optax
import torch
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import optx
from optx import parity


def make_model():
    torch.manual_seed(0)
    return torch.nn.ModuleDict({"up": torch.nn.Linear(4, 6), "mix": torch.nn.Linear(6, 6)})


def make_optimizer(model):
    return torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)


def carry(axes, tx):
    model = make_model()
    optimizer = make_optimizer(model)
    for p in model.parameters():
        p.grad = p.detach().sin()
    optimizer.step()

    sharding = NamedSharding(jax.make_mesh((2,), ("x",), axis_types=(axes,)), PartitionSpec("x"))
    shapes = {
        name: {
            "kernel": jax.ShapeDtypeStruct(layer.weight.T.shape, "float32", sharding=sharding),
            "bias": jax.ShapeDtypeStruct(layer.bias.shape, "float32", sharding=sharding),
        }
        for name, layer in model.items()
    }
    params = parity.weights_to_flax(model, shapes)
    assert not params["mix"]["kernel"].is_fully_addressable
    # Other names, so that the values must be read to pair them.
    assert not parity.match(model, {"a": params["mix"], "b": params["up"]}).unpaired
    state = parity.to_optax(model, optimizer, params, tx)
    moment = optax.tree.get(state, "mu")["mix"]["kernel"]
    assert moment.sharding.is_equivalent_to(sharding, 2)
    np.testing.assert_array_equal(
        multihost_utils.process_allgather(moment, tiled=True),
        optimizer.state[model["mix"].weight]["exp_avg"].T,
    )

    @jax.jit
    def step(params, state):
        updates, state = tx.update(params, state, params)
        return optax.apply_updates(params, updates), state

    params, state = step(params, state)
    for p in model.parameters():
        p.grad = p.detach().clone()
    optimizer.step()
    other = make_model()
    resumed = make_optimizer(other)
    parity.weights_to_torch(params, other)
    parity.to_torch(params, state, other, resumed, tx=tx)
    torch.testing.assert_close(other.state_dict(), model.state_dict())
    torch.testing.assert_close(resumed.state_dict()["state"], optimizer.state_dict()["state"])
    return params


def halving_late():
    """It has a counter that optx does not know."""
    return optax.GradientTransformation(
        lambda _: {"calls": jax.numpy.zeros((), int)},
        lambda g, state, _: (
            jax.tree.map(lambda x: x / (1 + (state["calls"] > 99)), g),
            {"calls": state["calls"] + 1},
        ),
    )


def main(address, index):
    jax.config.update("jax_num_cpu_devices", 1)
    jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)
    stock = optax.adamw(0.01, weight_decay=0.1)
    carry(AxisType.Explicit, optax.chain(stock, halving_late()))
    params = carry(AxisType.Auto, optx.adamw(0.01, weight_decay=0.1))
    if jax.process_index() == 1:  # The check needs no other process.
        assert parity.check(make_model(), make_optimizer, params, stock, total_steps=4).ok
    multihost_utils.sync_global_devices("done")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
