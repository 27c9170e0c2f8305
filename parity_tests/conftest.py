import functools
import gc
import os
from dataclasses import replace
from importlib.metadata import version

# Before JAX starts. The tests spend most of their time compiling, so unless XLA_FLAGS is set they
# skip LLVM's optimisations. XLA's own simplifications, which can change results, still run.
_QUICK = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
IS_PINNED_JAX = version("jaxlib").startswith("0.10.")
if IS_PINNED_JAX:
    _QUICK += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", _QUICK)
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")  # No test reads them.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("HF_HUB_OFFLINE", "1")
# The tensors are tiny and the tests run in several processes, whose idle threads would spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import hypothesis
import jax
import pytest
import torch

import optx.transforms.muon
import optx.transforms.platforms
import optx.transforms.tasks
import optx.transforms.updates
import optx_torch.step.orthogonal
from optx.spec.algorithms import registry

if IS_PINNED_JAX:  # A new MLIR context for each of thousands of tiny programs takes a minute.
    jax._src.interpreters.mlir.make_ir_context = functools.cache(
        jax._src.interpreters.mlir.make_ir_context
    )
torch.set_num_threads(1)
gc.set_threshold(100_000)  # Importing and tracing make many objects, and little garbage.
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--draws", type=int, default=10, help="set-ups in each of the property tests")


def pytest_runtest_setup():
    """Keep the garbage collector from walking through the libraries and their caches again.

    JAX's caches grow to millions of objects, and accelerate asks for a collection in every run.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture
def register():
    """`optx.register`, undone after the test."""
    before = dict(registry.ALGORITHMS)
    yield optx.register
    registry.ALGORITHMS.clear()
    registry.ALGORITHMS.update(before)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True)
def whatever_the_cpu(monkeypatch):
    """torch's Muon follows the CPU's instructions, and no test's result may."""
    monkeypatch.setattr(
        optx_torch.step.orthogonal, "has_bfloat16", lambda device: device.type != "cpu"
    )


@pytest.fixture(params=["float32", "bfloat16"])
def products(request, monkeypatch):
    """Muon on a device without bfloat16 products, and on one with them."""
    narrow = request.param == "bfloat16"
    for name in ("CPU", "ACCELERATOR"):
        tuning = replace(getattr(optx.transforms.platforms, name), bfloat16_products=narrow)
        monkeypatch.setattr(optx.transforms.platforms, name, tuning)
    monkeypatch.setattr(optx_torch.step.orthogonal, "has_bfloat16", lambda device: narrow)
    _forget_compiled_steps()
    yield request.param
    _forget_compiled_steps()


def _forget_compiled_steps():
    optx.transforms.tasks.make_tasks.cache_clear()
    optx.transforms.updates._call_on_each_layer.clear_cache()
    optx.transforms.muon.orthogonalize.clear_cache()
