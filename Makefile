PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

# Each worker loads PyTorch and runs compilers, and on a GPU they all share the card.
PYTEST := $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4

# `make test-gpu PYTHON=python3` runs that Python as it is, with no venv and no installing.
GPU_PYTHON := $(if $(filter command line,$(origin PYTHON)),$(PYTHON))
GPU_TESTS ?= gpu and not slow
GPU_WORKERS ?= 16

.PHONY: demo test test-gpu test-all lint bench

demo: $(INSTALLED)
	$(BIN)/python examples/train.py

test: $(INSTALLED)
	$(PYTEST) -m "not slow"

test-gpu: $(if $(GPU_PYTHON),,$(INSTALLED))
	$(or $(GPU_PYTHON),$(BIN)/python) -m pytest --require-gpu -m "$(GPU_TESTS)" \
		--numprocesses=auto --maxprocesses=$(GPU_WORKERS) --dist=worksteal

test-all: $(INSTALLED)
	$(PYTEST)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p c128_inductor

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks --publish

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@
