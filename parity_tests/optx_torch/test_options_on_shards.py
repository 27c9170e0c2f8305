"""The average, group metrics, skipping and stochastic rounding, in two processes."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import optx
import optx_torch
from optx_torch.parallel import shards
from parity_tests.support.processes import run_ranks

RECIPE = optx.Recipe(
    [optx.Group(optx.AdamW(), where=optx.Key("bias"), name="biases"), optx.Group(optx.AdamW())],
    optx.schedules.constant(0.01),
    ema=0.5,
    skip_nonfinite=True,
    stochastic_rounding=True,
)
X = torch.linspace(-1, 2, 15).view(3, 5)


def new_model(dtype=torch.float64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1)).to(dtype)


def loss_of(model):
    return model(X.to(next(model.parameters()).dtype)).square().sum()


def run(model, is_spoilt=True):
    """Three steps with an evaluation after each. One element of the second's gradient is NaN."""
    optimizer, _ = optx_torch.build(RECIPE, model, group_metrics=True)
    losses = []
    for step in range(3):
        loss_of(model).backward()
        if step == 1 and is_spoilt:
            shards.local(model[0].weight.grad, model[0].weight)[0, 0] = torch.nan
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad(), optimizer.eval_weights():
            losses.append(loss_of(model).item())
    weights = [shards.full_tensor(p.detach()) for p in model.parameters()]
    metrics = {name: float(x) for name, x in optimizer.metrics().items()}
    return optimizer, {"losses": losses, "weights": weights, "metrics": metrics}


def state_of(model, optimizer):
    keys = "model_state_dict", "optim_state_dict"
    return dict(zip(keys, get_state_dict(model, optimizer), strict=True))


def resumed_loss(first, optimizer, second, folder):
    dcp.save(state_of(first, optimizer), checkpoint_id=folder)
    optimizer, _ = optx_torch.build(RECIPE, second)
    dcp.load(state := state_of(second, optimizer), checkpoint_id=folder)
    set_state_dict(second, optimizer, **state)
    with torch.no_grad(), optimizer.eval_weights():
        return loss_of(second).item()


def as_a_stage(rank):
    model = new_model()[2 * rank]
    recipe = dataclasses.replace(RECIPE, ema=None)
    optimizer, _ = optx_torch.build(recipe, model, norm_group=dist.group.WORLD, group_metrics=True)
    model.bias.grad = torch.full_like(model.bias, 2.0)
    optimizer.step()
    return float(optimizer.metrics()["biases/grad_norm"])


def work(rank, folder):
    mesh, found = init_device_mesh("cpu", (2,)), {}
    for dtype in (torch.bfloat16, torch.float64):
        model = fully_shard(new_model(dtype), mesh=mesh)
        optimizer, found[str(dtype)] = run(model, is_spoilt=rank == 0)
    second = fully_shard(new_model(), mesh=mesh)
    found["resumed"] = resumed_loss(model, optimizer, second, folder / "checkpoint")
    found["replica"] = run(new_model(torch.bfloat16))[1]["weights"]
    found["stages"] = as_a_stage(rank)
    flat = FullyShardedDataParallel(
        new_model(), device_id=torch.device("cpu"), use_orig_params=True
    )
    with pytest.raises(optx.OptxError, match="ema needs the model's own weights, but FSDP1"):
        optx_torch.build(RECIPE, flat)
    return found


@pytest.mark.slow
def test_shards_and_replicas_take_one_processs_steps(tmp_path):
    (_, wide), (_, narrow) = run(new_model()), run(new_model(torch.bfloat16))
    assert wide["losses"][0] == wide["losses"][1] != wide["losses"][2]
    for found in run_ranks(__name__, 2, tmp_path):
        torch.testing.assert_close(found["torch.float64"], wide, rtol=1e-12, atol=0)
        assert found["resumed"] == pytest.approx(wide["losses"][-1], rel=1e-12)
        for weights in (found["torch.bfloat16"]["weights"], found["replica"]):
            torch.testing.assert_close(weights, narrow["weights"], rtol=0, atol=0)
        assert found["stages"] == pytest.approx(2 * 8**0.5)
