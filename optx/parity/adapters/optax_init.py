"""An Optax chain's fresh state, without the arrays that are about to be replaced."""

from collections.abc import Collection, Sequence
from typing import Any

import jax

from optx.parity.adapters.user_code import failure
from optx.parity.arrays import without_values
from optx.spec.errors import OptxError


def fresh_shapes(tx: Any, params: Any) -> Any:
    try:
        return jax.eval_shape(tx.init, params)
    except OptxError:
        raise
    except Exception as error:
        raise failure("the Optax chain's init in JAX", "before step 0", error) from error


def fresh_leaves(
    tx: Any, params: Any, shapes: Sequence[Any], replaced: Collection[int]
) -> list[Any]:
    """The state's leaves. Of those that are `replaced`, only the form and the placement."""
    arrays = jax.tree.leaves(params)
    shardings = {getattr(x, "sharding", None) for x in arrays}
    if len(shardings) > 1 or isinstance(shardings.pop(), jax.sharding.NamedSharding):
        # Only running it shows how the chain shards its state.
        leaves = jax.tree.leaves(tx.init(params))
        return [without_values(x, x) if i in replaced else x for i, x in enumerate(leaves)]

    @jax.jit
    def the_rest(params: Any) -> dict[int, Any]:
        return {i: x for i, x in enumerate(jax.tree.leaves(tx.init(params))) if i not in replaced}

    made = the_rest(params)
    return [made[i] if i in made else without_values(x, arrays[0]) for i, x in enumerate(shapes)]
