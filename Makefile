PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint install-test setup

run: setup
	$(BIN)/fedco run $(ARGS)

test: setup
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install-test: setup
	$(BIN)/python tools/check_install.py

setup: .venv/.installed

.venv/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 14) or sys.exit("fedco needs Python 3.14 or newer: make PYTHON=python3.14")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	@touch $@
