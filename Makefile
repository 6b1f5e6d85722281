PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test sweep onnx-nodes oracle assemble lint bench gpu-check

# The CUDA compiler is a large download, so only machines with an NVIDIA GPU get it.
demo: .venv/.demo
	@if nvidia-smi >/dev/null 2>&1; then $(MAKE) --no-print-directory .venv/.cuda; fi
	$(BIN)/python examples/train_mnist.py $(ARGS)

# The tests start many processes. Where Python is set not to write bytecode, each would compile the package anew.
# The tests also fill the cores, so idle threads of BLAS and OpenMP must sleep at once.
test: export OPENBLAS_THREAD_TIMEOUT = 4
test: export OMP_WAIT_POLICY = passive
test: .venv/.dev
	$(BIN)/python -m compileall -q tracejit benchmarks examples tests/emulator
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal $(ARGS)

sweep: .venv/.dev
	$(BIN)/python -m tests.stateful_programs 0 3000 $(ARGS)

onnx-nodes: .venv/.dev
	$(BIN)/python -m tests.onnx_nodes $(ARGS)

oracle: .venv/.dev
	$(BIN)/python -m tests.oracle $(ARGS)

assemble: .venv/.dev
	$(BIN)/python -m tests.assemble $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(ARGS)

# This uses the packages that $(PYTHON) already has, so it needs no network.
gpu-check:
	$(PYTHON) tools/gpu_check.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each extra, so that the demo does not wait for the test tools or the benchmark's peers.
.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
