# Every target creates the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= auto
# The CUDA toolchain compiles kernels with no GPU, but exists only for Linux here.
CUDA ?= $(if $(filter Linux,$(shell uname -s)),cu12)

BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -q -n $(JOBS) --dist worksteal
comma := ,
extras = $(if $(CUDA),$(CUDA)$(comma))$(1)

.PHONY: demo test test-slow test-exhaustive test-libraries lint

demo: $(VENV)/.base
	$(BIN)/numbafp4 demo

# Numba chooses its simulator at import, so those tests need a second process. Either fails if it runs nothing.
test: $(VENV)/.test
	$(PYTEST) -m "not slow"
	NUMBA_ENABLE_CUDASIM=1 $(PYTEST) -m "not slow"

# Compiles more variants of each kernel and CPU loop.
test-slow: $(VENV)/.test
	$(PYTEST) -m slow
	NUMBA_ENABLE_CUDASIM=1 $(PYTEST) -m slow

# Assembles every tile and every format for every architecture, and loads quantised models of many kinds.
test-exhaustive: $(VENV)/.test .venv-libraries/.libraries
	$(PYTEST) --exhaustive -m exhaustive
	.venv-libraries/bin/pytest -q -n $(JOBS) --dist worksteal --exhaustive tests/stacks/test_transformers.py

# PyTorch can be installed only beside CUDA 13, so it gets an environment of its own.
test-libraries: .venv-libraries/.libraries
	.venv-libraries/bin/pytest -q -n $(JOBS) --dist worksteal tests/stacks tests/runtime/test_libraries.py tests/kernels/test_gemm_assembly.py

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

%/bin/pip:
	$(PYTHON) -m venv $*

$(VENV)/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".$(if $(CUDA),[$(CUDA)])"
	touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[$(call extras,$*)]"
	touch $@

.venv-libraries/.libraries: pyproject.toml | .venv-libraries/bin/pip
	.venv-libraries/bin/pip install -q -e ".[$(if $(CUDA),cu13$(comma))test,test-libraries,notebooks]" torch==2.13.0
	touch $@
