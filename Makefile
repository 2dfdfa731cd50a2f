# Each target makes the environment that it needs. That is .venv, on the newest supported Python that is installed.
# `make test PYTHON=python3.11` uses .venv-3.11 instead.
ifdef PYTHON
VENV ?= .venv-$(shell $(PYTHON) -c 'import sys; print(*sys.version_info[:2], sep=".")')
else
PYTHON := $(shell tools/find-python 3.13 3.12 3.11)
VENV ?= .venv
endif
# EXTRA=cuda or EXTRA=tpu adds that extra in an environment of its own, so that the other tests never see it.
ifeq ($(MAKECMDGOALS),bench)
EXTRA ?= $(shell nvidia-smi --list-gpus >/dev/null 2>&1 && echo cuda)
endif
HERE := $(VENV)$(if $(EXTRA),-$(EXTRA))
BIN := $(HERE)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup
# The tests start hundreds of processes, and those in namespaces cannot write bytecode.
BYTECODE := $(BIN)/python -m compileall -q protos service trainer
ANYWHERE := not gpu and not peers and not libtpu and not cuda_compiler
SELECT ?= not slow and not system
MARKER_cuda := cuda_compiler
MARKER_tpu := libtpu
# Even --dry-run runs a line that names MAKE itself.
SUBMAKE := $(MAKE)

.PHONY: demo test test-all test-compilers test-compiler test-peers test-gpu lint generate bench kit

demo: $(HERE)/.installed
	$(BIN)/meshwright run examples/demo.yaml

test: $(HERE)/.installed-dev
	$(BYTECODE)
	$(PYTEST) -m "($(SELECT)) and $(ANYWHERE)" $(PYTEST_FLAGS)

# Also the slow tests, and those that need the programs in .ci/run, namespaces, root or a download. A skip fails.
test-all: $(HERE)/.installed-dev
	$(BYTECODE)
	$(PYTEST) -m "$(ANYWHERE)" --no-skips $(PYTEST_FLAGS)

# The tests of each accelerator's compiler that can be installed here, or of those in COMPILERS="cuda tpu".
test-compilers: $(HERE)/.created
	@extras="$(COMPILERS)"; test -n "$$extras" || extras=$$(tools/find-compilers $(BIN)/python) || exit; \
	for extra in $$extras; do $(SUBMAKE) test-compiler EXTRA=$$extra || exit; done

# These are long and share nothing, so the workers take them one by one.
test-compiler: $(HERE)/.installed-dev
	$(PYTEST) --dist load -m "$(or $(MARKER_$(EXTRA)),$(error Set EXTRA to cuda or tpu))" --no-skips $(PYTEST_FLAGS)

# transformers needs an older tokenizers, which this leaves in the environment.
test-peers: $(HERE)/.installed-dev
	$(BIN)/python -m pip install --quiet --constraint tests/peers/constraints.txt --editable ".[peers]"
	$(PYTEST) tests/peers --no-skips $(PYTEST_FLAGS)

test-gpu:
	$(MAKE) $(VENV)-cuda/.installed-dev EXTRA=cuda
	JAX_PLATFORMS=cuda,cpu $(VENV)-cuda/bin/python -m pytest -m gpu --no-skips $(PYTEST_FLAGS)

lint: $(HERE)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python protos/generate.py --check
	$(BIN)/python docs/generate.py --check

generate: $(HERE)/.installed-dev
	$(BIN)/python protos/generate.py
	$(BIN)/python docs/generate.py

# `make bench PARTS="step fsdp"` runs some of it. Those two need no Ray. The TPU's parts need EXTRA=tpu.
bench: $(HERE)/.installed-dev
	$(BIN)/python -m benchmarks $(if $(PARTS),--parts $(PARTS))

# One file that tests and times Meshwright on a GPU machine with no network. docs/guides/gpu-kit.md describes it.
kit: $(HERE)/.created
	$(BIN)/python -m benchmarks.kit.pack dist/meshwright-kit.pyz

$(HERE)/.created:
	@test -n "$(PYTHON)" || { echo "Found no Python 3.11 to 3.13 with its venv module. Install one, or set PYTHON." >&2; exit 1; }
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Meshwright needs Python 3.11 or newer: set PYTHON.")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(HERE)
	touch $@

$(HERE)/.installed: pyproject.toml constraints.txt | $(HERE)/.created
	@echo "Installing Meshwright into $(HERE), on $$($(BIN)/python --version). The first time takes a few minutes."
	$(INSTALL) --editable ".$(if $(EXTRA),[$(EXTRA)])"
	touch $@

$(HERE)/.installed-dev: $(HERE)/.installed
	$(INSTALL) --editable ".[dev]"
	touch $@
