PYTHON ?= python3
VENV ?= .venv
TORCH_VENV ?= .venv-torch-$(TORCH)
PIN := --constraint constraints.txt
BIN := $(VENV)/bin

.PHONY: demo test test-torch test-heavy test-install test-emulated fuzz lint bench bench-budget bench-more conformance docs

demo: $(VENV)/.has-demo
	$(BIN)/python examples/train_gpt.py $(ARGS)

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 $(ARGS)

# The tests under another version of torch, in a venv of their own: make test-torch TORCH=2.11.0
test-torch:
	$(if $(TORCH),,$(error Name a version, as in make test-torch TORCH=2.11.0))
	$(MAKE) test VENV=$(TORCH_VENV) PIN=torch==$(TORCH)

# Tensors past 2**31 elements, thousands of kernels, and the real limits. It needs about 10 GiB.
test-heavy: $(VENV)/.has-test
	$(BIN)/python -m pytest -q tests/heavy.py $(ARGS)

# A wheel and a git install of the last commit, each in a new venv.
test-install:
	PYTHON=$(PYTHON) tests/installed.sh

# Every test that takes a backend, on the CUDA emulator.
test-emulated: $(VENV)/.has-test
	$(BIN)/python -m pytest -q -n auto --emulate-all -k emulated_cuda $(ARGS)

# 21,000 random programs, with the generated C under sanitizers. It needs GCC's libasan and libubsan.
fuzz: $(VENV)/.has-test
	$(BIN)/python -m fuzz $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.speed $(ARGS)
	$(BIN)/python -m benchmarks.memory

# Compile times, call overheads, and other dtypes and layouts.
bench-more: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.startup $(ARGS)
	$(BIN)/python -m benchmarks.layouts

conformance: $(VENV)/.has-test
	$(BIN)/python -m conformance $(ARGS)

# The pages that are written from the code.
docs: $(VENV)/.has-test
	$(BIN)/python -m docs.generate

bench-budget: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.budget $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra in pyproject.toml.
$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(PIN) --editable ".[$*]"
	touch $@
