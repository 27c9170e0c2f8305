"""The check on models that are too large to run whole."""

import functools

import jax
import jax.numpy as jnp
import optax
import optimi
import pytest
import torch
from torch.optim import AdamW
from typer.testing import CliRunner

import optx
import optx_torch
from optx.cli.main import app
from optx.parity import check, recipe_from_torch
from parity_tests.support import ports
from parity_tests.support.ports import LR, WD
from parity_tests.support.twins import ALGORITHMS, recipe_for

HUGE = {"up": (11_008, 4096), "down": (4096, 11_008), "gate": (16, 4096)}


def run(shapes, make, tx, **options):
    """On linear layers of these shapes, without weights."""
    with torch.device("meta"):
        model = torch.nn.ModuleDict({n: torch.nn.Linear(*s[::-1]) for n, s in shapes.items()})
    leaf = lambda *shape: jax.ShapeDtypeStruct(shape, "float32")  # noqa: E731
    params = {n: {"kernel": leaf(i, o), "bias": leaf(o)} for n, (o, i) in shapes.items()}
    return check(model, make, params, tx, **{"total_steps": 34, **options})


def decaying_above(size):
    def make(model):
        groups = [
            {"params": [p], "weight_decay": WD * (p.numel() > size)} for p in model.parameters()
        ]
        return AdamW(groups, LR)

    return make


def large(params):
    return jax.tree.map(lambda p: p.size > 1e5, params)


def in_lambdas(tx):
    return optax.GradientTransformation(lambda p: tx.init(p), lambda *args: tx.update(*args))


@pytest.mark.slow
@pytest.mark.parametrize(
    "shapes", [{"big": (512, 512), "small": (16, 512)}, HUGE], ids=["512", "huge"]
)
@pytest.mark.parametrize(
    "tx",
    [optx.adamw(LR, weight_decay=WD, mask=large), in_lambdas(ports.adamw(mask=large))],
    ids=["ours", "wrapped"],
)
def test_a_mask_by_size(tx, shapes):
    assert run(shapes, decaying_above(1e5), tx).verdict == "same"
    (finding,) = run(shapes, decaying_above(1e12), tx).findings
    assert finding.cause == "weight_decay"
    assert set(finding.parameters) == {f"{n}.weight" for n, (o, i) in shapes.items() if o * i > 1e5}


class FactoredRms(torch.optim.Optimizer):
    def __init__(self, params, factored_from=128):
        super().__init__(params, {"lr": LR})
        self.factored_from, self.count = factored_from, 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        beta = 1 - self.count**-0.8
        for p in self.param_groups[0]["params"]:
            state, square = self.state[p], p.grad**2 + 1e-30

            def average(key, x, state=state):
                state[key] = beta * state.get(key, 0) + (1 - beta) * x
                return state[key]

            if p.ndim == 2 and min(p.shape) >= self.factored_from:
                rows, cols = (average(dim, square.mean(dim, keepdim=True)) for dim in (1, 0))
                moment = rows * cols / rows.mean()
            else:
                moment = average("v", square)
            p -= LR * p.grad / moment.sqrt()


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(200, 210), (400, 410), (4000, 4100)])
def test_a_second_moment_that_is_factored_from_a_size_on(shape):
    tx = optax.chain(optax.scale_by_factored_rms(), optax.scale(-LR))
    report = run({"w": shape}, lambda model: FactoredRms(model.parameters()), tx)
    assert (report.verdict, report.findings) == ("same", [])
    never = run({"w": shape}, lambda model: FactoredRms(model.parameters(), 10**9), tx)
    assert never.verdict == ("inconclusive" if shape[0] == 4000 else "different")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adamw", "stable", "scale", "muon"])
def test_our_algorithms_at_any_size(name):
    recipe = recipe_for(ALGORITHMS[name])
    make = functools.partial(optx_torch.build, recipe)
    report = run(HUGE, make, optx.build(recipe), total_steps=8)
    assert report.verdict == "same", report


def muon_and_adamw(model):
    matrices, rest = ([p for p in model.parameters() if p.ndim == rank] for rank in (2, 1))
    muon = torch.optim.Muon(matrices, LR, weight_decay=WD, nesterov=False)
    return [muon, AdamW(rest, LR, weight_decay=0)]


def stable(model):
    return optimi.StableAdamW(ports.groups(model), LR)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:the recipe was read")
@pytest.mark.parametrize("make", [muon_and_adamw, stable, ports.hf_cosine(5, 40)])
def test_a_recipe_is_read_from_a_model_of_any_size(make):
    with torch.device("meta"):
        model = torch.nn.Sequential(torch.nn.Linear(4096, 11_008), torch.nn.Linear(11_008, 4096))
    recipe = recipe_from_torch(model, make, total_steps=40, torch_clip_norm=1.0)
    assert (recipe.clip_norm, recipe.schedule.peak) == (1.0, LR)


@pytest.mark.slow
def test_muon_from_stock_parts_at_any_size():
    assert run(HUGE, muon_and_adamw, ports.muon()).verdict == "same"
    late = ports.muon(rate=lambda step: jnp.where(step < 30, LR, LR / 2))
    report = run(HUGE, muon_and_adamw, late)
    assert (report.verdict, report.first_step) == ("different", 30)
    report = run(HUGE, muon_and_adamw, ports.muon(rate=2 * LR))
    assert [finding.cause for finding in report.findings] == ["learning_rate"]


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "verdict"), [(640, "same"), (16_384, "inconclusive")])
def test_a_constant_that_fits_the_real_size_alone_is_no_fault(rows, verdict):
    tx = ports.muon(factor=lambda i, o: 2.0)
    report = run({"w": (rows, rows // 4)}, muon_and_adamw, tx, total_steps=4)
    assert (report.verdict, report.findings) == (verdict, [])


def test_a_rate_that_follows_the_width():
    def make(model):
        return AdamW(
            [{"params": [p], "lr": 1 / p.shape[-1]} for p in model.parameters()], weight_decay=0
        )

    def by_width(power):
        scale = optax.stateless_with_tree_map(lambda u, p: u / p.shape[0] ** power)
        return optax.chain(optax.adam(1.0), scale)

    assert run(HUGE, make, by_width(1)).verdict == "same"
    assert run(HUGE, make, by_width(0.5)).verdict == "different"


@pytest.mark.parametrize("clip", [optax.clip_by_global_norm, optx.clip_grad_norm])
def test_a_limit_on_the_updates_that_only_real_sizes_reach(clip):
    tx = optax.chain(ports.adamw(), clip(10.0))  # The real norm is 28, and the proxies' under 1.
    report = run(HUGE, ports.torch_adamw, tx)
    assert (report.verdict, report.ok, bool(report)) == ("inconclusive", False, False)
    assert "threshold on a norm" in report.reason
    assert "Check a narrower model" in report.reason
    assert report.to_dict()["verdict"] == "inconclusive"
    with pytest.raises(AssertionError, match="inconclusive"):
        report.raise_if_failed()


def test_accumulated_gradients_may_be_clipped_at_any_size():
    tx = optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1.0), ports.adamw()), 2)
    assert run(HUGE, ports.torch_adamw, tx, torch_clip_norm=1.0).verdict == "same"


class SlowerWhenLarge(AdamW):
    def step(self):
        for group in self.param_groups:
            group["lr"] = LR / 2 if group["params"][0].numel() > 1e5 else LR
        super().step()


@pytest.mark.slow
def test_a_torch_optimizer_that_looks_at_sizes():
    make = lambda model: SlowerWhenLarge(ports.groups(model))  # noqa: E731
    assert run({"w": (400, 300)}, make, ports.adamw()).verdict == "different"
    assert run({"w": (2048, 1024)}, make, ports.adamw()).verdict == "different"
    assert run({"w": (8192, 8192)}, make, ports.adamw()).verdict == "inconclusive"


@pytest.mark.slow
def test_a_scheduler_that_looks_at_sizes_later_on():
    def make(model):
        optimizer = ports.torch_adamw(model)

        def function(step):
            if step == 30 and optimizer.param_groups[0]["params"][0].numel() > 1e5:
                optimizer.param_groups[0]["lr"] /= 2

        return optimizer, function

    assert run({"w": (400, 300)}, make, ports.adamw()).first_step == 30
    assert run(HUGE, make, ports.adamw()).verdict == "inconclusive"


class SlowerWhenLargeLaterOn(AdamW):
    calls = 0

    def step(self):
        self.calls += 1
        if self.calls == 31 and self.param_groups[0]["params"][0].numel() > 1e5:
            self.param_groups[0]["lr"] /= 2
        super().step()


@pytest.mark.slow
def test_an_optimizer_that_looks_at_sizes_later_on():
    make = lambda model: SlowerWhenLargeLaterOn(ports.groups(model), LR)  # noqa: E731
    assert run({"w": (400, 300)}, make, ports.adamw()).first_step == 30
    assert "from step 30 on" in run(HUGE, make, ports.adamw()).reason


def test_the_command_exits_with_3_without_a_verdict(tmp_path):
    (port := tmp_path / "port.py").write_text(
        "import jax, optax, torch\n"
        "model = torch.nn.Linear(8192, 8192, bias=False, device='meta')\n"
        "params = {'kernel': jax.ShapeDtypeStruct((8192, 8192), 'float32')}\n"
        "make_optimizer = lambda model: torch.optim.Adam(model.parameters())\n"
        "tx = optax.chain(optax.adam(1e-3), optax.clip_by_global_norm(1.0))\n"
    )
    result = CliRunner().invoke(app, ["check", str(port), "--plot", str(tmp_path / "port.png")])
    assert (result.exit_code, "inconclusive" in result.stdout) == (3, True)
