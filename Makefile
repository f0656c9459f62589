PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test lint test-install

demo: .venv/runtime
	$(BIN)/python examples/demo.py

test: .venv/dev
	$(BIN)/python -m pytest

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Serves a request from a built wheel and from a git URL, each in a new environment.
test-install: .venv/dev
	$(BIN)/python -m pytest -m install

.venv/runtime: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

# The kernel tests need this Triton's interpreter. It is installed apart, as a CUDA build of torch pins its own.
.venv/dev: .venv/runtime
	$(INSTALL) --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps triton==3.9.0
	touch $@
