# Each target makes the environment that it needs. `make test PYTHON=python3.12 VENV=.venv-3.12` uses another.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup
SELECT ?= not slow and not system and not gpu and not peers

.PHONY: demo test test-all test-peers test-gpu lint generate bench

demo: $(VENV)/.installed
	$(BIN)/meshwright run examples/demo.yaml

test: $(VENV)/.installed-dev
	$(PYTEST) -m "$(SELECT)" $(PYTEST_FLAGS)

# Also the slow tests, and those that need the programs in .ci/run, namespaces, root or a download. A skip fails.
test-all:
	$(MAKE) test SELECT="not gpu and not peers" PYTEST_FLAGS="--no-skips $(PYTEST_FLAGS)"

# transformers needs an older tokenizers, which this leaves in the environment.
test-peers: $(VENV)/.installed-dev
	$(BIN)/python -m pip install --quiet --constraint tests/peers/constraints.txt --editable ".[peers]"
	$(PYTEST) tests/peers --no-skips $(PYTEST_FLAGS)

test-gpu: $(VENV)/.installed-dev
	$(INSTALL) --editable ".[cuda]"
	JAX_PLATFORMS=cuda,cpu $(BIN)/python -m pytest -m gpu --no-skips $(PYTEST_FLAGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python protos/generate.py --check
	$(BIN)/python docs/generate.py --check

generate: $(VENV)/.installed-dev
	$(BIN)/python protos/generate.py
	$(BIN)/python docs/generate.py

bench: $(VENV)/.installed-dev .venv-torch/.installed-torch .venv-maxtext/.installed
	$(BIN)/python -m benchmarks.step_speed benchmarks/step_speed.yaml --torch-python $(abspath .venv-torch/bin/python)
	$(BIN)/python -m benchmarks.service_overhead benchmarks/step_speed.yaml
	$(BIN)/python -m benchmarks.checkpoint_speed
	$(BIN)/python -m benchmarks.tpu_compile --maxtext-python $(abspath .venv-maxtext/bin/python)
	$(BIN)/python -m benchmarks.many_fits
	$(BIN)/python -m benchmarks.init_memory
	$(BIN)/python -m benchmarks.random_programs
	$(BIN)/python -m benchmarks.layouts
	$(BIN)/python -m benchmarks.layouts --cpu
	$(BIN)/python -m benchmarks.planned_jobs.memory
	$(BIN)/python -m benchmarks.planned_jobs.speed
	$(BIN)/python -m benchmarks.planned_jobs.times
	$(BIN)/python -m benchmarks.data_speed
	$(BIN)/python -m benchmarks.flipped_bits
	$(BIN)/python -m benchmarks.service_scale
	$(BIN)/python -m benchmarks.service_scale.pages
	$(BIN)/python -m benchmarks.chaos
	$(BIN)/python -m benchmarks.chaos.elastic
	$(INSTALL) "ray[train]"
	$(BIN)/python -m benchmarks.recovery_speed

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Meshwright needs Python 3.11 or newer: set PYTHON.")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@echo "Installing Meshwright into $(VENV). The first time takes a few minutes."
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) --editable ".[dev]"
	touch $@

.venv-torch/.installed-torch:
	$(or $(TORCH_PYTHON),$(PYTHON)) -m venv .venv-torch
	.venv-torch/bin/python -m pip install --quiet torch==2.13.0 numpy
	touch $@

# MaxText needs Python 3.12. It gets the JAX and the TPU compiler that we are tested with.
.venv-maxtext/.installed:
	$(or $(MAXTEXT_PYTHON),$(PYTHON)) -m venv .venv-maxtext
	.venv-maxtext/bin/python -m pip install --quiet "maxtext[tpu]==0.2.7" jax==0.12.1 libtpu==0.0.53.3
	touch $@
