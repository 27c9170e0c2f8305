"""Both frameworks against numbers from the original optimizers and schedulers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import optx
import optx_torch
from optx.parity.checking import tolerances
from optx.spec import contract
from parity_tests.support.twins import ARRAYS, CASES, PRESETS, golden_twins, preset

TWINS = golden_twins()
STEPS = CASES["steps"]
GRADIENTS = [{name: ARRAYS[f"grads/{name}"][s] for name in TWINS.values} for s in range(STEPS)]


def run(side, case, dtype):
    if side == "torch":
        return TWINS.run_torch(preset(case), GRADIENTS, dtype)
    return TWINS.run_jax(preset(case), GRADIENTS, dtype, jit=side == "jit")


def assert_golden(got, case, dtype):
    expected = {name: ARRAYS[f"final/{case}/{name}"] for name in TWINS.values}
    muon = CASES["updates"][case]["muon"]
    TWINS.assert_close(got, expected, STEPS, dtype, muon)
    for name in muon:
        moved, wanted = (np.linalg.norm(x[name] - TWINS.values[name]) for x in (got, expected))
        assert moved == pytest.approx(wanted, rel=0.01)


DTYPES = ("float64", "float32")
MUON_CASES = [case for case, about in CASES["updates"].items() if about["muon"]]


@pytest.mark.parametrize(
    ("case", "side", "dtype"),
    [
        # Each case meets both frameworks and both dtypes, and each source eager JAX too.
        *((case, "torch", DTYPES[i % 2]) for i, case in enumerate(CASES["updates"])),
        *((case, "jit", DTYPES[1 - i % 2]) for i, case in enumerate(CASES["updates"])),
        *((case, "eager", DTYPES[i // 3]) for i, case in enumerate(PRESETS)),
    ],
)
def test_updates(case, side, dtype):
    assert_golden(run(side, case, dtype), case, dtype)


@pytest.mark.parametrize(
    ("case", "side", "products"),
    [
        (case, side, ("float32", "bfloat16")[(i + j) % 2])
        for i, case in enumerate(MUON_CASES)
        for j, side in enumerate(("torch", "jit"))
    ],
    indirect=["products"],
)
def test_muon_is_within_the_contract_of_the_originals_with_and_without_bfloat16(
    case, side, products
):
    got = run(side, case, "float32")
    assert_golden(got, case, "float32")
    for name in CASES["updates"][case]["muon"] if products == "float32" else ():
        original = ARRAYS[f"final_bfloat16/{case}/{name}"]
        gap, moved = (np.linalg.norm(original - x[name]) for x in (got, TWINS.values))
        assert gap <= 3e-2 * moved, name


def test_the_tolerances_are_those_that_the_manual_promises():
    assert (contract.FLOAT64, contract.FLOAT32, contract.BFLOAT16) == (1e-11, 5e-5, 3e-2)
    assert (tolerances.UPDATE, tolerances.NEGLIGIBLE) == (1e-6, 1e-6)


@pytest.mark.parametrize("case", CASES["updates"])
def test_plans(case):
    recipe, about = preset(case), CASES["updates"][case]
    plan = optx_torch.explain(recipe, TWINS.model())
    assert plan == optx.explain(recipe, TWINS.tree("float32"), layout=TWINS.layout)
    assert {n for n in plan if isinstance(plan[n].algorithm, optx.Muon)} == set(about["muon"])
    assert {n for n in plan if not plan[n].weight_decay} == set(about["no_decay"])


@pytest.mark.parametrize("case", CASES["schedules"])
def test_rates(case):
    about, expected = CASES["schedules"][case], ARRAYS[f"lr/{case}"]
    recipe = getattr(optx.presets, about["preset"])(**about["config"])
    optimizer, scheduler = optx_torch.build(recipe, torch.nn.Linear(2, 2))
    rates = []
    for _ in expected:
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    np.testing.assert_allclose(rates, expected, rtol=0, atol=1e-12 * recipe.schedule.peak)

    bits = expected.astype("float32").tobytes()
    steps = jnp.arange(len(expected))
    jitted = jax.jit(recipe.schedule)
    assert np.float32(rates).tobytes() == bits
    assert np.asarray(recipe.schedule(steps)).tobytes() == bits
    one_by_one = np.arange(len(expected), dtype="int32")
    assert np.array([jitted(step) for step in one_by_one]).tobytes() == bits
    eager = [recipe.schedule(jnp.asarray(step)) for step in one_by_one[::7]]
    assert np.array(eager).tobytes() == expected[::7].astype("float32").tobytes()
    with jax.enable_x64():
        assert np.array_equal(jax.jit(jax.vmap(recipe.schedule))(steps), rates)
