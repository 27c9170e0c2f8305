"""One set of parameters in both frameworks, fed the same gradients.

The mapping between the two is written out here, so that the tests do not lean on `Layout`.
"""

import io
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from torch import nn

import optx
import optx_torch
from examples import normuon
from optx.spec.algorithms import registry
from parity_tests.support import contract

GOLDEN = Path(__file__).parents[1] / "golden"
CASES = json.loads((GOLDEN / "cases.json").read_text())
ARRAYS = dict(np.load(GOLDEN / "arrays.npz"))
TOLERANCE = {"float64": contract.FLOAT64, "float32": contract.FLOAT32}

_MODULES = {
    "linear": lambda: nn.Linear(1, 1, bias=False),
    "conv": lambda: nn.Conv2d(1, 1, 1, bias=False),
    "embedding": lambda: nn.Embedding(1, 1),
    "norm": lambda: nn.RMSNorm(1),
    "bare": nn.Module,
}
_KEYS = {"linear": "kernel", "conv": "kernel", "embedding": "embedding", "norm": "scale"}


class Twins:
    def __init__(self, kinds, values):
        """`kinds` maps a torch name to the kind of its module, and `values` to its array."""
        self.kinds, self.values = kinds, values
        convs = [name for name, kind in kinds.items() if kind == "conv" and values[name].ndim > 2]
        self.layout = optx.Layout(axes=dict.fromkeys(convs, "conv"))

    @classmethod
    def random(cls, shapes, seed=0):
        rng = np.random.default_rng(seed)
        values = {n: rng.normal(size=shape).astype("float32") for n, (_, shape) in shapes.items()}
        return cls({name: kind for name, (kind, _) in shapes.items()}, values)

    def model(self, dtype="float64", device="cpu"):
        root = nn.Module()
        for name, kind in self.kinds.items():
            *path, key = name.split(".")
            module = root
            for depth, part in enumerate(path):
                if not hasattr(module, part):
                    last = depth == len(path) - 1 and key == "weight"
                    module.add_module(part, _MODULES[kind if last else "bare"]())
                module = getattr(module, part)
            value = torch.tensor(self.values[name]).to(device, getattr(torch, dtype))
            setattr(module, key, nn.Parameter(value))
        return root

    def _place(self, name, ndim):
        *path, key = name.split(".")
        if key != "weight" or self.kinds[name] == "bare":
            return (*path, key), tuple(range(ndim))
        key = _KEYS[self.kinds[name]]
        return (*path, key), (*range(2, ndim), 1, 0) if key == "kernel" else tuple(range(ndim))

    def tree(self, dtype="float64", values=None, xp=jnp):
        tree = {}
        for name, value in (values or self.values).items():
            (*path, key), order = self._place(name, value.ndim)
            node = tree
            for part in path:
                node = node.setdefault(part, {})
            node[key] = xp.asarray(np.transpose(value, order), dtype)
        return tree

    def from_tree(self, tree):
        values = {}
        for name, value in self.values.items():
            path, order = self._place(name, value.ndim)
            node = tree
            for part in path:
                node = node[part]
            values[name] = np.asarray(node).astype("float64").transpose(np.argsort(order))
        return values

    def gradients(self, steps, kind="ordinary", seed=1):
        rng = np.random.default_rng(seed)
        scales = {
            "ordinary": lambda step, shape: 1.0,
            "zero": lambda step, shape: float(step in (2, 3)),
            "tiny": lambda step, shape: 10 ** rng.uniform(-12, -5, shape),
            "spiky": lambda step, shape: 100.0 if step % 4 == 3 else 0.01,
        }
        return [
            {
                name: np.asarray(rng.normal(size=v.shape) * scales[kind](step, v.shape), "float32")
                for name, v in self.values.items()
            }
            for step in range(steps)
        ]

    def run_jax(self, tx, gradients, dtype="float64", jit=True):
        return self.jax_runner(tx, dtype, jit)(gradients)

    def jax_runner(self, tx, dtype="float64", jit=True):
        """A function from a run's gradients to its last weights, which compiles once."""
        if isinstance(tx, optx.Recipe):
            tx = optx.build(tx, layout=self.layout)

        def step(params, state, grads):
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        # `jit` takes NumPy's arrays much sooner than `jnp.asarray` does.
        step, xp = (jax.jit(step), np) if jit else (step, jnp)

        def run(gradients):
            with jax.enable_x64(dtype == "float64"):
                params = self.tree(dtype)
                state = tx.init(params)
                for grads in gradients:
                    params, state = step(params, state, self.tree(dtype, grads, xp))
                return self.from_tree(params)

        return run

    def run_torch(self, make, gradients, dtype="float64", device="cpu"):
        model = self.model(dtype, device)
        steppers = optx_torch.build(make, model) if isinstance(make, optx.Recipe) else make(model)
        train(model, steppers, gradients)
        return weights(model)

    def errors(self, got, expected, steps, dtype="float64"):
        eps = float(np.finfo(dtype).eps) if dtype else 0.0
        return {
            name: contract.update_error(
                got[name] - start, expected[name] - start, start, steps=steps, eps=eps
            )
            for name, start in ((n, v.astype("float64")) for n, v in self.values.items())
        }

    def assert_close(self, got, expected, steps, dtype="float64", muon=()):
        for name, error in self.errors(got, expected, steps, dtype).items():
            narrow = name in muon and dtype != "float64"
            assert error <= (contract.BFLOAT16 if narrow else TOLERANCE[dtype]), (name, error)


def train(model, steppers, gradients):
    for grads in gradients:
        for name, p in model.named_parameters():
            if p.requires_grad:
                p.grad = torch.tensor(grads[name]).to(p.device, p.dtype)
        for stepper in steppers if isinstance(steppers, list | tuple) else [steppers]:
            stepper.step()


def weights(model):
    return {n: p.detach().double().cpu().numpy().copy() for n, p in model.named_parameters()}


def golden_twins():
    kinds = {p["name"]: p["module"] for p in CASES["parameters"]}
    return Twins(kinds, {name: ARRAYS[f"init/{name}"] for name in kinds})


SMALL = Twins.random(
    {
        "embed.weight": ("embedding", (10, 6)),
        "up.weight": ("linear", (16, 6)),
        "up.bias": ("linear", (16,)),
        "mix.weight": ("linear", (8, 8)),
        "down.weight": ("linear", (6, 16)),
        "norm.weight": ("norm", (6,)),
    }
)
MATRICES = ("up.weight", "mix.weight", "down.weight")

ALGORITHMS = {
    "adamw": optx.AdamW(),
    "decoupled": optx.AdamW(b2=0.95, decay_by="schedule"),
    "stable": optx.StableAdamW(),
    "scale": optx.AdamWScale(),
    "muon": optx.Muon(),
    "muon_sum": optx.Muon(form="sum", adjust_lr="match_rms_adamw"),
}

REGISTERED = {name: cls() for name, cls in registry.ALGORITHMS.items() if cls is not optx.Frozen}
"""Every algorithm at its defaults, and below the settings that take other paths."""
REGISTERED |= {
    "SGD with momentum": optx.SGD(0.9, dampening=0.1),
    "NAdam with L2": optx.AdamW(nesterov=True, decay_by="gradient"),
    "AdamW by the schedule": ALGORITHMS["decoupled"],
    "factored Adafactor": optx.Adafactor(min_dim_size_to_factor=2, momentum=0.9),
    "Optax's RMSprop": optx.RMSprop(0.9, momentum=0.9, eps_in_sqrt=True, rate_inside=True),
    "SOAP that refreshes often": optx.SOAP(precondition_every=2, max_dim=16),
    "torch's Adafactor": optx.Adafactor(form="torch", eps=1e-12),
    "summed Muon": ALGORITHMS["muon_sum"],
    "Polar Express": optx.Muon(form="optax", ns_coefficients="polar_express"),
}
assert normuon.NorMuon() in REGISTERED.values()


def registered(third):
    """For a costly test: every algorithm, and a third of the other settings, from 0 to 2."""
    others = [name for name in REGISTERED if name not in registry.ALGORITHMS]
    return [name for name in REGISTERED if name not in others or name in others[third::3]]


def recipe_for(algorithm, *, steps=40, peak=0.01, weight_decay=0.1, clip_norm=1.0, **options):
    """The algorithm wherever it can go, with a warm-up, a decay mask and clipping."""
    where = optx.Everything()
    if algorithm.min_ndim:
        where = optx.Ndim(min=algorithm.min_ndim) & ~optx.Key("embedding")
    if getattr(algorithm, "decay_by", "lr") == "schedule" or isinstance(algorithm, optx.Adafactor):
        weight_decay *= peak
    return optx.Recipe(
        [
            optx.Group(algorithm, where=where, weight_decay=weight_decay),
            optx.Group(optx.AdamW(), weight_decay=weight_decay),
        ],
        optx.schedules.warmup_cosine(
            peak, total_steps=steps, warmup_steps=2, start_ratio=0.1, end_ratio=0.1
        ),
        decay=optx.Ndim(min=2),
        clip_norm=clip_norm,
        **options,
    )


def preset(case, **changes):
    """The recipe of one of the golden update cases."""
    case = CASES["updates"][case]
    return getattr(optx.presets, case["preset"])(**{**case["config"], **changes})


PRESETS = (
    "tinyworlds_muon",
    "irodori_muon",
    "echo",
    "flasht5_cosine",
    "modernbert_decoupled_stableadamw",
    "blt_cosine",
)
"""One case for each source."""


def stored(*objects):
    buffer = io.BytesIO()
    torch.save([x.state_dict() for x in objects], buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def same_bits(a, b):
    a, b = weights(a), weights(b)
    return all(a[name].tobytes() == b[name].tobytes() for name in a)
