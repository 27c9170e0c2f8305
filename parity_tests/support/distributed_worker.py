"""One of two processes for test_sharding: every algorithm under DDP and FSDP2, with a restart."""

import itertools

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import optx
import optx_torch
from optx_torch.parallel.shards import full_tensor
from parity_tests.support.twins import REGISTERED, recipe_for

STEPS = 4
DTYPES = (torch.float64, torch.float32)
CASES = [
    *(("fsdp2", name, DTYPES[i % 2]) for i, name in enumerate(REGISTERED)),
    *(("ddp", name, DTYPES[1 - i % 2]) for i, name in enumerate(REGISTERED)),
]
"""Each algorithm meets both wrappers and both dtypes, apart from SOAP."""
# In float32 its contract needs gradients of full rank, and this model's are not.
CASES = [
    (engine, name, torch.float64 if "SOAP" in name else dtype) for engine, name, dtype in CASES
]


def make_model(dtype):
    """Odd row counts shard unevenly, and the last layer leaves one process with nothing."""
    torch.manual_seed(0)
    sizes = [5, 7, 7, 7, 7, 1]
    layers = [nn.Linear(a, b) for a, b in itertools.pairwise(sizes)]
    return nn.Sequential(*layers[:-1], nn.Tanh(), layers[-1]).to(dtype)


def advance(model, optimizer, scheduler, steps, rows):
    for step in steps:
        batch = torch.randn(4, 5, generator=torch.Generator().manual_seed(step)) * 10 ** (step % 2)
        (model(batch[rows].to(next(model.parameters()).dtype)) - 3).square().mean().backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


def start(name, wrap, dtype):
    model, recipe = wrap(make_model(dtype)), recipe_for(REGISTERED[name], clip_norm=0.5)
    replicas = getattr(model, "process_group", None) if name != "summed Muon" else None
    return model, *optx_torch.build(recipe, model, replica_group=replicas)


def like_the_parameter(name, p):
    slots = {
        **optx.AdamW().state(p.shape),
        **(REGISTERED[name].state(tuple(p.shape)) if p.ndim >= REGISTERED[name].min_ndim else {}),
    }
    return {slot.torch_key or key for key, slot in slots.items() if slot.shape is None}


def state_of(model, optimizer, scheduler):
    parts = (*get_state_dict(model, optimizer), scheduler.state_dict())
    return dict(zip(("model", "optimizer", "scheduler"), parts, strict=True))


def work(rank, folder):
    mesh, rows, results = init_device_mesh("cpu", (2,)), slice(2 * rank, 2 * rank + 2), {}
    wrappers = {
        "ddp": nn.parallel.DistributedDataParallel,
        "fsdp2": lambda model: fully_shard(model, mesh=mesh),
    }
    for engine, name, dtype in CASES:
        wrap = wrappers[engine]
        first, second = start(name, wrap, dtype), start(name, wrap, dtype)
        advance(*first, range(2), rows)
        dcp.save(state_of(*first), checkpoint_id=(saved := folder / f"{engine}{name}{dtype}"))
        advance(*first, range(2, STEPS), rows)
        dcp.load(state := state_of(*second), checkpoint_id=saved)
        set_state_dict(
            *second[:2],
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )
        second[2].load_state_dict(state["scheduler"])
        advance(*second, range(2, STEPS), rows)
        results[engine, name, str(dtype)] = {
            "straight": [full_tensor(p).detach() for p in first[0].parameters()],
            "resumed": [full_tensor(p).detach() for p in second[0].parameters()],
            "names": [n for g in second[1].param_groups for n in g["param_names"]],
            "sharded_alike": all(
                getattr(x, "placements", None) == getattr(p, "placements", None)
                for p, state in second[1].state.items()
                for key, x in state.items()
                if torch.is_tensor(x) and key in like_the_parameter(name, p)
            ),
        }
    return results
