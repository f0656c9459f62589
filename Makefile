PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test lint test-long test-install test-clients

demo: .venv/runtime
	$(BIN)/python examples/demo.py

test: .venv/dev
	$(BIN)/python -m pytest

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests for which CI has no time: larger versions, and some that wait out a timeout.
test-long: .venv/dev
	$(BIN)/python -m pytest -m long

# Serves a request from a built wheel and from a git URL, each in a new environment.
test-install: .venv/dev
	$(BIN)/python -m pytest -m install

# Runs AReaL, sglang-router and guidellm, from an environment of their own, and the openai package against real engines.
test-clients: .venv/dev .venv-clients/installed
	$(BIN)/python -m pytest -m 'not install' tests/clients tests/server/test_openai.py

.venv/runtime: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

# The kernel tests need this Triton's interpreter. It is installed apart, as a CUDA build of torch pins its own.
.venv/dev: .venv/runtime
	$(INSTALL) --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps triton==3.9.0
	touch $@

.venv-clients/installed: tests/clients/requirements.txt tests/clients/requirements-no-deps.txt constraints.txt
	$(PYTHON) -m venv .venv-clients
	.venv-clients/bin/pip install --quiet --constraint constraints.txt --requirement tests/clients/requirements.txt
	.venv-clients/bin/pip install --quiet --no-deps --requirement tests/clients/requirements-no-deps.txt
	touch $@
