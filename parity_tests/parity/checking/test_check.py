"""The migration check."""

import json
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import optx
import optx_torch
from optx.parity import check
from parity_tests.support import ports
from parity_tests.support.reports import report_on, run
from parity_tests.support.twins import PRESETS, SMALL, Twins, preset, weights


@pytest.mark.slow
@pytest.mark.parametrize("fault", ports.FAULTS)
def test_a_planted_fault_gets_its_cause_and_no_other(fault):
    report = report_on(fault)
    assert not report.ok
    assert sorted(finding.cause for finding in report.findings) == ports.FAULTS[fault]["causes"], (
        report
    )


@pytest.mark.slow
@pytest.mark.parametrize("port", ports.CORRECT)
def test_a_correct_port_gets_no_finding(port):
    report = run(**ports.CORRECT[port])
    assert report.ok, report
    report.raise_if_failed()


@pytest.mark.slow
@pytest.mark.parametrize("case", PRESETS)
def test_every_preset_passes(case):
    recipe = preset(case)
    report = run(lambda model: optx_torch.build(recipe, model), optx.build(recipe), total_steps=20)
    assert report.ok, report


ONE = Twins({"w": "bare"}, {"w": np.ones(1)})


def test_l2_is_named():
    (finding,) = run(
        lambda m: torch.optim.Adam(m.parameters(), 0.1, weight_decay=0.1),
        optax.adamw(0.1, weight_decay=0.1),
        ONE,
    ).findings
    assert (finding.cause, finding.torch_value) == (
        "weight_decay",
        "L2, added to the gradient (0.1)",
    )


def test_no_tolerance_hides_a_lost_decay():
    (finding,) = run(
        lambda m: torch.optim.AdamW(m.parameters(), 1e-3), optax.adam(1e-3), ONE
    ).findings
    assert (finding.cause, finding.torch_value, finding.jax_value) == ("weight_decay", 0.01, 0)


def test_a_cosine_over_n_is_told_from_one_over_n_minus_1():
    report = report_on("a cosine over N - 1")
    (in_torch, in_jax), *_ = report._causes.curves
    assert (in_torch[4], in_jax[4]) == pytest.approx((0.1859423, 0.1), abs=1e-6)


def test_the_companion_of_optaxs_muon_has_nesterov():
    make = lambda m: torch.optim.AdamW(m.parameters(), 0.1, weight_decay=0)  # noqa: E731
    assert [f.cause for f in run(make, optax.contrib.muon(0.1), ONE).findings] == ["nesterov"]


def test_a_report_in_each_of_its_forms(tmp_path):
    report = run(**ports.FAULTS["one wrong leaf in the mask"], total_steps=50)
    (finding,) = report.findings
    assert finding.parameters == ("norm.weight",)
    sentence = "weight_decay: norm.weight decays in JAX (0.1) and not in torch. Pass a mask"
    assert str(finding).startswith(sentence)
    with pytest.raises(AssertionError, match=r"norm\.weight decays in JAX"):
        report.raise_if_failed()
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert (
        data["ok"],
        data["findings"][0]["jax_value"],
        round(data["errors"]["norm.weight"], 6),
    ) == (False, 0.1, 1)
    assert "<td>weight_decay</td>" in report._repr_html_()
    report.plot(tmp_path / "report.png")
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")


def test_nothing_of_the_users_is_disturbed():
    def make(model):
        random.random(), np.random.rand(), torch.rand(1)
        return ports.with_frozen_embedding(model)

    def everything():
        return (
            random.getstate(),
            np.random.get_state()[1].tobytes(),
            torch.get_rng_state().tolist(),
            torch.get_default_dtype(),
            jax.config.jax_enable_x64,
            [(p.grad, p.requires_grad, p.dtype, p.tolist()) for p in model.parameters()],
        )

    model = SMALL.model("bfloat16")
    before = everything()
    assert check(
        model, make, SMALL.tree("bfloat16"), ports.frozen(ports.adamw()), total_steps=20
    ).ok
    assert everything() == before


def test_an_abstract_model_gets_its_labels_from_the_real_shapes():
    with torch.device("meta"):
        model = torch.nn.ModuleDict(
            {"big": torch.nn.Linear(8192, 30_000), "small": torch.nn.Linear(8192, 16)}
        )
    shape = jax.ShapeDtypeStruct
    params = {
        name: {"kernel": shape((8192, n), "float32"), "bias": shape((n,), "float32")}
        for name, n in (("big", 30_000), ("small", 16))
    }

    def make(model):
        groups = [
            {"params": [p], "weight_decay": 0.1 * (p.numel() > 1e6)} for p in model.parameters()
        ]
        return torch.optim.AdamW(groups, fused=True)

    def tx(size):
        return optax.adamw(
            1e-3, weight_decay=0.1, mask=lambda p: jax.tree.map(lambda x: x.size > size, p)
        )

    report = check(model, make, params, tx(1e6), total_steps=4)
    assert report.ok
    assert "proxy tensors" in " ".join(report.notes)
    (finding,) = check(model, make, params, tx(1e5)).findings
    assert (finding.cause, finding.parameters) == ("weight_decay", ("small.weight",))
    adagrad = check(
        model,
        lambda m: torch.optim.Adagrad(m.parameters(), 0.1, 0, 0, 0.1, 0),
        params,
        optax.adagrad(0.1, eps=0),
        total_steps=4,
    )
    assert adagrad.ok
    assert "needs real tensors" in " ".join(adagrad.notes)


def test_misuse_is_named():
    model, params = SMALL.model("float32"), SMALL.tree("float32")
    plateau = ports.scheduled(torch.optim.lr_scheduler.ReduceLROnPlateau)
    short = ports.scheduled(lambda o: torch.optim.lr_scheduler.LambdaLR(o, [1.0, 0.5].__getitem__))
    for make, tree, tx, message in [
        (lambda _: ports.torch_adamw(model), params, ports.adamw(), "build it from that model"),
        (lambda _: None, params, ports.adamw(), "what make_optimizer returns"),
        (plateau, params, ports.adamw(), "ReduceLROnPlateau"),
        (short, params, ports.adamw(), "total_steps"),
        (ports.torch_adamw, params, optax.adamw, "Optax transformation"),
        (
            ports.torch_adamw,
            params | {"extra": jnp.ones(3)},
            ports.adamw(),
            "not be paired: Flax extra",
        ),
        (lambda m: torch.optim.SGD(m.parameters(), 0), params, optax.sgd(0), "nothing to compare"),
    ]:
        with pytest.raises(optx.OptxError, match=message):
            check(model, make, tree, tx)
    assert all((value == SMALL.values[name]).all() for name, value in weights(model).items())
