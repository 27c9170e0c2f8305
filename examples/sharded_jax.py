"""Muon on a mesh with explicit axes. Without accelerators, it uses 8 simulated CPU devices."""

from typing import Any

import jax
import optax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optx

jax.config.update("jax_num_cpu_devices", 8)
mesh = jax.make_mesh((jax.device_count(),), ("model",), axis_types=(AxisType.Explicit,))
tx = optx.muon(0.05, weight_decay=0.01, mask=optx.wd_mask)


@jax.jit
def step(params: Any, state: Any, x: jax.Array) -> tuple[Any, Any, jax.Array]:
    def loss_of(params: Any) -> Any:
        return ((x @ params["kernel"] + params["bias"] - 1) ** 2).mean()

    loss, grads = jax.value_and_grad(loss_of)(params)
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


with jax.set_mesh(mesh):
    x = jax.random.normal(jax.random.key(0), (32, 16))
    params = {
        "kernel": jax.numpy.ones((16, 64), out_sharding=P(None, "model")) / 16,
        "bias": jax.numpy.zeros(64, out_sharding=P("model")),
    }
    state = tx.init(params)
    for count in range(30):
        params, state, loss = step(params, state, x)
        if count % 10 == 0:
            print(f"loss {float(loss):.4f}")
        jax.block_until_ready(params)  # Simulated devices share a few threads.
    print("the momentum is sharded as", state.momentum["kernel"].sharding.spec)
