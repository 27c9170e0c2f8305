"""Identifying the algorithm and the state of an optimizer that no library knows."""

import pytest
import torch

import optx
from optx.parity.adapters.torch_groups import identify_group
from parity_tests.support import home_made


class Renamed(torch.optim.Optimizer):
    """`rule(group, state, gradient)` gives the direction. The decay is AdamW's."""

    def __init__(self, params, rule, **settings):
        super().__init__(params, {"lr": 0.01, "weight_decay": 0.1, **settings})
        self.rule = rule

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                kept = self.state[p].setdefault("kept", torch.zeros_like(p))
                p -= group["lr"] * (self.rule(group, kept, p.grad) + group["weight_decay"] * p)


def lion(group, kept, g):
    direction = kept.lerp(g, 1 - group["ahead"]).sign()
    kept.lerp_(g, 1 - group["memory"])
    return direction


def heavy_ball(group, kept, g):
    return kept.mul_(0.85).add_(g)


def muon(group, kept, g):
    x = g + group["mu"] * kept.mul_(group["mu"]).add_(g)
    x = x / (x.norm() + 1e-7)
    for _ in range(group["iterations"]):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x * 0.2 * max(x.shape) ** 0.5


CASES = {
    "other keys": (
        lambda ps: Renamed(ps, lion, memory=0.985, ahead=0.87),
        optx.Lion(0.87, b2=0.985),
    ),
    "a number in its code": (lambda ps: Renamed(ps, heavy_ball), optx.SGD(0.85, decay_by="lr")),
    "Muon": (
        lambda ps: Renamed(ps, muon, mu=0.9, iterations=4),
        optx.Muon(0.9, ns_steps=4, adjust_lr="match_rms_adamw", form="sum"),
    ),
    "NAdamW": (
        lambda ps: home_made.LookingAhead(ps, 0.01),
        optx.AdamW(0.8, b2=0.95, eps=1e-7, nesterov=True),
    ),
    "Lamb": (lambda ps: home_made.Trusting(ps, 0.01), optx.Lamb(0.8, b2=0.95, eps=1e-7)),
    "a subclass": (
        lambda ps: home_made.DecayingByTheSchedule(ps, 0.01, 1e-3),
        optx.AdamW(decay_by="schedule"),
    ),
}


def identified(make):
    optimizer = make(torch.nn.Linear(2, 2, bias=False).parameters())
    return identify_group(optimizer.param_groups[0], optimizer)


@pytest.mark.parametrize("name", CASES)
def test_an_optimizer_is_known_by_its_updates(name):
    make, expected = CASES[name]
    assert identified(make).algorithm == expected


def test_a_setting_follows_the_key_that_held_its_value():
    adapter = identified(CASES["other keys"][0])
    adapter.group["memory"] = 0.5
    assert adapter.read_algorithm() == optx.Lion(0.87, b2=0.5)
    assert [adapter.key(*slot) for slot in adapter.slots((2, 2)).items()] == ["kept"]


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [torch.optim.NAdam, torch.optim.LBFGS])
def test_an_optimizer_that_runs_no_registered_algorithm_is_refused(optimizer):
    with pytest.raises(optx.OptxError, match=f"no algorithm for {optimizer.__name__}"):
        identified(optimizer)
