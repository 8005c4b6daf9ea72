PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-espnet lint install

demo: install
	$(BIN)/evomerge demo

# Two test processes share the cores, so each one's Ray gets one.
PYTEST := OMP_NUM_THREADS=1 RAY_OVERRIDE_RESOURCES='{"CPU": 1}' $(BIN)/pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder

test: install
	$(PYTEST) -m 'not slow'

test-slow: install
	$(PYTEST) -m slow

# ESPnet needs an older torch, so it has an environment of its own.
test-espnet: .venv-espnet/installed
	OMP_NUM_THREADS=1 .venv-espnet/bin/python -m pytest -q tests/espnet

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("evomerge needs Python 3.11 or newer. Try: make PYTHON=python3.12 $(MAKECMDGOALS)")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv-espnet/installed: pyproject.toml tests/espnet/constraints.txt
	$(PYTHON) -m venv .venv-espnet
	.venv-espnet/bin/pip install --constraint tests/espnet/constraints.txt --editable '.[espnet]' hypothesis pytest
	touch $@
