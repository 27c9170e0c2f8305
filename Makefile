# Every target sets up .venv by itself. Pass options as ARGS, as in: make demo ARGS="--preset blt"
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet -c constraints.txt
EXAMPLES := linen nnx_model sharded_jax plain_torch hf_trainer fsdp2 normuon speedrun \
	lora_torch lora_nnx lightning_module mixture_of_experts nnx_experts

.PHONY: demo test slow-test verdict-test tpu-test lint examples docs bench bench-test wheel-test lowest-test newest-test

demo: .venv/.product
	$(BIN)/optx demo --force $(ARGS)

test: .venv/.tools
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow" $(ARGS)

slow-test: .venv/.tools
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m slow $(ARGS)

# With the file's other tests selected too, one process would get both halves of the draws.
verdict-test: .venv/.tools
	$(BIN)/pytest --numprocesses 2 -rP parity_tests/parity/checking/test_verdict_property.py \
	-k nothing_is_false --draws 300 $(ARGS)

# libtpu compiles for chips that are not there. It gets no network, since it would ask a cloud
# metadata server about them, and a folder of its own, since JAX would otherwise always load it.
tpu-test: .venv/.libtpu
	TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=v5litepod-4 TPU_WORKER_HOSTNAMES=localhost \
	JAX_PLATFORMS=cpu PYTHONPATH=.venv/libtpu \
	unshare --map-root-user --net $(BIN)/pytest parity_tests/transforms/tpu_compilation.py $(ARGS)

lint: .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

examples: .venv/.tools
	set -e; for name in $(EXAMPLES); do echo "examples/$$name.py"; $(BIN)/python examples/$$name.py; done

docs: .venv/.tools
	$(BIN)/mkdocs build --strict

bench: .venv/.tools
	$(BIN)/python -m benchmarks.steps $(ARGS)
	$(BIN)/python -m benchmarks.migration $(filter --quick,$(ARGS))
	$(BIN)/python -m benchmarks.pairing $(filter --quick,$(ARGS))

# Its times mean nothing, so XLA may skip LLVM's optimisations, as in the tests.
bench-test: .venv/.tools
	XLA_FLAGS="--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false" \
	$(MAKE) bench ARGS=--quick

wheel-test: .venv/.tools
	PYTHON=$(PYTHON) bash .ci/wheel-test

lowest-test:
	PYTHON=$(PYTHON) bash .ci/lowest-test $(ARGS)

newest-test:
	bash .ci/newest-test $(ARGS)

.venv/.product: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[all]'
	touch $@

.venv/.tools: .venv/.product requirements-dev.txt
	$(INSTALL) -r requirements-dev.txt
	$(INSTALL) --no-deps timm
	touch $@

# The version that `jax[tpu]` asks for at the JAX of constraints.txt.
.venv/.libtpu: .venv/.tools
	$(INSTALL) --no-deps --upgrade --target .venv/libtpu libtpu==0.0.42
	touch $@
