PYTHON ?= python3
VENV ?= .venv
LOWEST ?= .venv-lowest
CONDA ?= micromamba
BIN := $(VENV)/bin
GPU_PYTHON ?= $(if $(wildcard $(VENV)/.dev),$(BIN)/python,$(PYTHON))
GPU_WORKERS ?= 8
OFFLINE := PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" HF_HUB_OFFLINE=1 $(GPU_PYTHON)
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
C_SOURCES := $(shell find src -name '*.c')

.PHONY: demo test test-lowest lint bench gpu gpu-tests gpu-bench gpu-rehearsal

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py

# Many tests start a process, and each would compile the package anew where Python writes no cache.
test: $(VENV)/.dev
	$(BIN)/python -m compileall -q src tests/support
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/python -m pytest --numprocesses 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src

bench: $(VENV)/.dev
	$(BIN)/python benchmarks/writer.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/json_history.py
	$(BIN)/python benchmarks/guard.py
	$(BIN)/python benchmarks/rollback.py
	$(BIN)/python benchmarks/findings.py
	$(BIN)/python benchmarks/report.py
	$(BIN)/python benchmarks/gpu.py
	$(BIN)/python benchmarks/layers.py cost

# These install nothing, since a GPU machine may have no network. Benchmarks need the device alone.
gpu:
	$(MAKE) --keep-going --jobs 1 gpu-tests gpu-bench

# A test that hangs or breaks the device ends only its own worker, and xdist starts another.
gpu-tests:
	TORCHINDUCTOR_COMPILE_THREADS=1 $(OFFLINE) -m pytest tests/gpu -q -ra --tb=short --durations 5 \
		--numprocesses $(GPU_WORKERS) --max-worker-restart 50 --continue-on-collection-errors \
		--timeout 150 --timeout-method thread

gpu-bench:
	$(OFFLINE) benchmarks/gpu.py

gpu-rehearsal:
	TRAINHEALTH_REHEARSE=1 $(MAKE) gpu

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml setup.py constraints.txt $(C_SOURCES) | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(INSTALL) --editable '.[dev]'
	touch $@

# conda-forge has a CPU build of this torch. PyPI's brings gigabytes of CUDA libraries.
$(LOWEST)/conda-meta/history:
	$(CONDA) create --yes --quiet --prefix $(abspath $(LOWEST)) --override-channels \
		--channel conda-forge python=3.13 pip 'pytorch=2.6.0=cpu_generic*' 'numpy=2.5'

$(LOWEST)/.installed: pyproject.toml setup.py constraints-lowest.txt $(C_SOURCES) \
		| $(LOWEST)/conda-meta/history
	$(LOWEST)/bin/python -m pip install --quiet --constraint constraints-lowest.txt \
		--editable '.[dev]'
	touch $@
