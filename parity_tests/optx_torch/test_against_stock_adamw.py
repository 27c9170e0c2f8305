"""Ours and `torch.optim.AdamW`, through the same random life of a training run."""

import copy

import hypothesis
import hypothesis.strategies as st
import torch
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch import nn

import optx
import optx_torch
from parity_tests.support.twins import stored

SHAPES = {"a": (3, 2), "b": (2, 2), "c": (3,), "d": ()}
NAMES = st.sets(st.sampled_from(sorted(SHAPES)))
RECIPE = optx.Recipe(
    [optx.Group(optx.AdamW(), weight_decay=0.1)],
    optx.schedules.constant(0.01),
    decay=optx.Ndim(min=2),
)
EDITS = st.sampled_from(
    [
        {"lr": 0.0},
        {"lr": 0.05},
        {"weight_decay": 0.0},
        {"weight_decay": 0.7},
        {"betas": (0.5, 0.8)},
        {"eps": 0.1},
        {"maximize": True},
        {"amsgrad": True},
    ]
)


class BothOptimizers(RuleBasedStateMachine):
    """Stock AdamW has every parameter from the start, each in a group of its own."""

    @initialize(frozen=NAMES.filter(lambda names: len(names) < len(SHAPES)))
    def build(self, frozen):
        torch.manual_seed(0)
        values = {name: torch.randn(shape, dtype=torch.float64) for name, shape in SHAPES.items()}
        self.model = nn.ParameterDict(values)
        self.twin = copy.deepcopy(self.model)
        self.freeze(frozen)
        self.ours, _ = optx_torch.build(RECIPE, self.model, missing_gradients="skip")
        groups = [{"params": p, "weight_decay": 0.1 * (p.ndim > 1)} for p in self.twin.values()]
        self.stock = torch.optim.AdamW(groups, lr=0.01)
        self.checkpoint, self.frozen_at_first = None, frozen

    @rule(names=NAMES)
    def freeze(self, names):
        for model in self.model, self.twin:
            for name, p in model.items():
                p.requires_grad_(name not in names)

    def stock_groups(self):
        return dict(zip(self.twin, self.stock.param_groups, strict=True))

    def held(self):
        return {name: group for group in self.ours.param_groups for name in group["param_names"]}

    @rule(without=NAMES, seed=st.integers(0, 9), scale=st.sampled_from([0.0, 1e-9, 1.0]))
    def step(self, without, seed, scale):
        generator, before = torch.Generator().manual_seed(seed), self.held()
        for name, p in self.model.items():
            if p.requires_grad and name not in without:
                p.grad = scale * torch.randn(p.shape, generator=generator, dtype=p.dtype)
                self.twin[name].grad = p.grad.clone()
        asks_too_much = any(g.get("maximize") or g.get("amsgrad") for g in before.values())
        try:
            self.ours.step()
        except optx.OptxError:
            assert asks_too_much
            for group in (*self.ours.param_groups, *self.stock.param_groups):
                group.update(maximize=False, amsgrad=False)
            self.ours.step()
        else:
            assert not asks_too_much
        self.note_newcomers()
        self.stock.step()
        self.ours.zero_grad()
        self.stock.zero_grad()

    def note_newcomers(self):
        """An unfrozen parameter takes the settings, edits and all, of the group that it joins."""
        for name, group in self.held().items():
            if name in self.frozen_at_first:
                self.frozen_at_first = self.frozen_at_first - {name}
                keys = ("lr", "weight_decay", "betas", "eps")
                self.stock_groups()[name].update({key: group[key] for key in keys})

    @rule(index=st.integers(0, 1), edit=EDITS)
    def edit_a_group(self, index, edit):
        group = self.ours.param_groups[index % len(self.ours.param_groups)]
        group.update(edit)
        for name in group["param_names"]:
            self.stock_groups()[name].update(edit)

    @rule()
    def save(self):
        self.ours.state_dict()
        self.note_newcomers()
        self.checkpoint = stored(self.model, self.ours, self.stock), set(self.held())

    @precondition(lambda self: self.checkpoint)
    @rule(rebuild=st.booleans())
    def load(self, rebuild):
        (weights, ours, stock), saved_names = self.checkpoint
        optimizer = self.ours
        if rebuild and any(p.requires_grad for p in self.model.values()):
            optimizer, _ = optx_torch.build(RECIPE, self.model, missing_gradients="skip")
        trains_more = any(
            name not in saved_names
            for group in optimizer.param_groups
            for name in group["param_names"]
        )
        try:
            optimizer.load_state_dict(ours)
        except optx.OptxError as error:
            assert trains_more, error
            return
        self.ours, self.frozen_at_first = optimizer, set(SHAPES) - saved_names
        self.stock.load_state_dict(copy.deepcopy(stock))
        for model in self.model, self.twin:
            model.load_state_dict(weights)

    @invariant()
    def agree(self):
        torch.testing.assert_close(
            self.model.state_dict(), self.twin.state_dict(), rtol=0, atol=1e-12
        )


TestBothOptimizers = BothOptimizers.TestCase
TestBothOptimizers.settings = hypothesis.settings(max_examples=80, stateful_step_count=30)
