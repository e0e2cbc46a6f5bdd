PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile

.PHONY: demo test test-slow test-all sweep gpu-check lint

demo: .venv/.installed
	$(BIN)/accelerate launch --config_file launch/single.yaml train_relora.py

test: .venv/.installed-dev
	$(PYTEST) -m "not slow"

test-slow: .venv/.installed-dev
	$(PYTEST) -m slow

test-all: test test-slow

sweep: .venv/.installed-dev
	PYTHONPATH=.:tests $(BIN)/python -m architectures.sweep
	PYTHONPATH=.:tests $(BIN)/python -m architectures.sweep --bf16

gpu-check:
	HF_HUB_OFFLINE=1 $(firstword $(wildcard $(BIN)/python) $(PYTHON)) benchmarks/gpu_check.py

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.installed: requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt
	touch $@

.venv/.installed-dev: requirements-dev.txt .venv/.installed
	$(BIN)/pip install -r requirements-dev.txt
	touch $@
