# Each target makes the environment that it needs. `make test PYTHON=python3.12 VENV=.venv-3.12` uses another.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup
SELECT ?= not slow and not system and not gpu and not peers
# Set it to 1 where the TPU compiler cannot be installed. The tests that need it are then skipped.
WITHOUT_LIBTPU ?= $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),,1)
export WITHOUT_LIBTPU
comma := ,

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

# `make bench PARTS="step fsdp"` runs some of it. Those two need no Ray.
bench: $(VENV)/.installed-dev
	if nvidia-smi --list-gpus >/dev/null 2>&1; then $(INSTALL) --editable ".[cuda]"; fi
	$(BIN)/python -m benchmarks $(if $(PARTS),--parts $(PARTS))

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Meshwright needs Python 3.11 or newer: set PYTHON.")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@echo "Installing Meshwright into $(VENV). The first time takes a few minutes."
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) --editable ".[dev$(if $(WITHOUT_LIBTPU),,$(comma)tpu)]"
	touch $@
