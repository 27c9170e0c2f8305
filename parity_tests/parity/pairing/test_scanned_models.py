"""`match(..., forward=)` pairs a scanned stack with torch's layers.

This file also runs under the newest JAX, where `flax.nnx` may not import. So it uses only linen.
"""

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

from optx import parity

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = np.random.default_rng(1).normal(size=(3, 5, 8)).astype(np.float32)


class Layers(linen.Module):
    count: int

    @linen.compact
    def __call__(self, x, _):
        for _ in range(self.count):
            x = jnp.tanh(linen.Dense(8)(x))
        return x, None


@pytest.mark.parametrize(
    ("per_iteration", "axis", "wrap"),
    [(1, 0, jax.jit), (1, 1, None), (2, 0, None)],
    ids=["jitted", "on the second axis", "a loop over pairs"],
)
def test_a_scanned_model_pairs_by_use(per_iteration, axis, wrap):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4)))
    scanned = linen.scan(
        linen.remat(Layers),
        variable_axes={"params": axis},
        split_rngs={"params": True},
        length=4 // per_iteration,
    )

    class Twin(linen.Module):
        @linen.compact
        def __call__(self, x):
            return scanned(per_iteration, name="stack")(x, None)[0]

    apply = wrap(Twin().apply) if wrap else Twin().apply
    shapes = jax.eval_shape(Twin().init, jax.random.key(0), X)
    forward = (lambda model: model(torch.from_numpy(X)), lambda variables: apply(variables, X))
    layout = parity.match(model, shapes, forward=forward)
    assert layout.stacked == {"stack": axis}
    variables = parity.weights_to_flax(model, shapes, layout=layout)
    np.testing.assert_allclose(forward[1](variables), forward[0](model).detach(), atol=1e-6)
