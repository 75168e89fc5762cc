PYTHON ?= python3
VENV ?= .venv
TORCH_VENV ?= .venv-torch-$(TORCH)
PYTHON_VENV ?= .venv-python-$(VERSION)
PIN := --constraint constraints.txt
BIN := $(VENV)/bin

.PHONY: demo test test-sweeps test-guards test-torch test-python test-compiler test-isa test-heavy test-install test-emulated fuzz lint bench bench-budget bench-more bench-training bench-science bench-calls bench-gpu-plan bench-operators bench-varying bench-symbolic conformance conformance-cuda conformance-sizes docs

demo: $(VENV)/.has-demo
	$(BIN)/python examples/train_gpt.py $(ARGS)

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 $(ARGS)

# The tests with the longer sweeps, and with NVRTC compiling each operator test's kernels.
test-sweeps:
	$(MAKE) test ARGS="--sweeps $(ARGS)"

# The tests, with each trace that jit would reuse compared with a new one.
test-guards:
	FUNCTRACE_CHECK_GUARDS=1 $(MAKE) test

# The tests under another version of torch, in a venv of their own: make test-torch TORCH=2.11.0
test-torch:
	$(if $(TORCH),,$(error Name a version, as in make test-torch TORCH=2.11.0))
	$(MAKE) test VENV=$(TORCH_VENV) PIN=torch==$(TORCH)

# The tests under another version of Python, in a venv of their own: make test-python VERSION=3.13
# That takes python3.13 from PATH, unless PYTHON names another interpreter.
test-python:
	$(if $(VERSION),,$(error Name a version, as in make test-python VERSION=3.13))
	$(MAKE) test VENV=$(PYTHON_VENV) PYTHON=$(if $(filter file,$(origin PYTHON)),python$(VERSION),$(PYTHON))

# The tests that exercise the generated C most, with another compiler: make test-compiler CC=clang
KERNEL_TESTS := tests/backends tests/compiler/test_fusion.py \
	$(patsubst %,tests/tracing/test_%.py,elementwise indexing losses matmul norms reductions)
test-compiler: $(VENV)/.has-test
	CC="$(CC)" $(BIN)/python -m pytest -q -n auto --maxprocesses 4 $(KERNEL_TESTS) $(ARGS)

# The tests with torch, oneDNN, MKL and the kernels limited to an x86 instruction set: make test-isa ISA=avx2
LIMITS_avx2 := ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2
LIMITS_default := ATEN_CPU_CAPABILITY=default ONEDNN_MAX_CPU_ISA=SSE41 MKL_ENABLE_INSTRUCTIONS=SSE4_2
test-isa:
	$(if $(LIMITS_$(ISA)),,$(error Name an instruction set: ISA=avx2, or ISA=default for torch's plain build))
	$(LIMITS_$(ISA)) $(MAKE) test

# Tensors past 2**31 elements, thousands of kernels, and the real limits. It needs about 10 GiB.
test-heavy: $(VENV)/.has-test
	$(BIN)/python -m pytest -q tests/heavy.py $(ARGS)

# A wheel and a git install of the last commit, each in a new venv.
test-install:
	PYTHON=$(PYTHON) tests/installed.sh

# Every test that takes a backend, on the CUDA emulator.
test-emulated: $(VENV)/.has-test
	$(BIN)/python -m pytest -q -n auto --emulate-all $(ARGS)

# 21,000 random programs, with the generated C under sanitizers. It needs GCC's libasan and libubsan.
fuzz: $(VENV)/.has-test
	$(BIN)/python -m fuzz $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.whole_models --costs
	$(BIN)/python -m benchmarks.speed $(ARGS)
	$(BIN)/python -m benchmarks.loops --first
	$(BIN)/python -m benchmarks.whole_models mamba --peers eager --costs
	$(BIN)/python -m benchmarks.recurrent --first
	$(BIN)/python -m benchmarks.memory

# Compile times, call overheads, and other dtypes and layouts.
bench-more: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.startup $(ARGS)
	$(BIN)/python -m benchmarks.layouts

# Whole steps with their optimizers, modules with hooks, flex_attention, and tensor parallelism.
bench-training: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.training --costs $(ARGS)
	$(BIN)/python -m benchmarks.hooks
	$(BIN)/python -m benchmarks.flex
	$(BIN)/torchrun --standalone --nproc-per-node 2 -m benchmarks.distributed

# Keys, NUTS, solvers, Laplacians, sparse products, gradients of while loops, and saved programs.
bench-science: $(VENV)/.has-bench
	for name in draws nuts solvers laplacian sparse control_flow extending; do \
		$(BIN)/python -m benchmarks.$$name || exit; done

# The plan of a large Llama for a GPU, beside eager's step on fake tensors. It needs no GPU.
bench-gpu-plan: $(VENV)/.has-test
	$(BIN)/python -m benchmarks.gpu_plan $(ARGS)

# What a launch and a call cost in Python, with CUDA's driver stubbed. For ratios: ARGS="--against OTHER_CHECKOUT"
bench-calls: $(VENV)/.has-test
	$(BIN)/python -m benchmarks.calls $(ARGS)

# Shapes and reads that change with each call, beside eager: make bench-varying ARGS="experts --items 50"
bench-varying: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.varying $(ARGS)

# Every operator of torch's suite beside eager: make bench-operators ARGS="'scatter.*' --samples 3 --threads 2"
bench-operators: $(VENV)/.has-test
	$(BIN)/python -m benchmarks.operators $(ARGS)

# A program with a symbolic size beside one that is made for its size: make bench-symbolic ARGS=gpt
bench-symbolic: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.symbolic $(ARGS)

conformance: $(VENV)/.has-test
	$(BIN)/python -m conformance $(ARGS)

# The same for CUDA tensors, with autocast and modules. It needs no GPU.
conformance-cuda: $(VENV)/.has-test
	$(BIN)/python -m conformance --cuda --samples 1 $(ARGS)

# The same with symbolic sizes: each sample is traced once, and called at other sizes.
conformance-sizes: $(VENV)/.has-test
	$(BIN)/python -m conformance --sizes --samples 1 --compiled-samples 0 $(ARGS)

# The pages that are written from the code.
docs: $(VENV)/.has-test
	$(BIN)/python -m docs.generate

bench-budget: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.budget $(ARGS)
	$(BIN)/python -m benchmarks.control_flow --memory

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra in pyproject.toml.
$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(PIN) --editable ".[$*]"
	touch $@
