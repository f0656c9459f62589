PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
SITE_PACKAGES := import sysconfig; print(sysconfig.get_path("purelib"))
HAS_PACKAGES := $(shell $(PYTHON) -c 'from importlib.util import find_spec as f; f("torch") and f("ray") and f("nixl") and print(1)')

.PHONY: demo gpu test programs lint test-long test-install test-clients test-trl test-verl test-lowest

demo: .venv/runtime
	$(BIN)/python examples/demo.py

# A file's tests share an engine, so each file stays with one worker.
test: programs
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: programs
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Runs the check, the GPU tests and the GPU benchmarks, or rehearses them on a CPU, into .gpu/report/report.md.
# PARTS="check large" runs only those. It builds .venv only if PYTHON lacks torch, Ray or NIXL.
# A torch for CPUs comes without Triton, which the rehearsal imports.
gpu: $(if $(HAS_PACKAGES),,.venv/dev)
	$(if $(HAS_PACKAGES),,$(BIN)/python -c 'import triton' 2>/dev/null || $(BIN)/python -m tests.programs)
	$(if $(HAS_PACKAGES),$(PYTHON),$(BIN)/python) -m benchmarks.gpu_run $(if $(OUT),--out '$(OUT)') $(PARTS)

# The tests for which CI has no time: larger versions, and some that wait out a timeout.
test-long: programs
	$(BIN)/python -m pytest -m long

# Serves a request from a built wheel and from a git URL, each in a new environment.
test-install: .venv/dev
	$(BIN)/python -m pytest -m install

# Runs AReaL, sglang-router and guidellm, from an environment of their own, and the openai package against real engines.
test-clients: .venv/dev .venv-clients/installed test-trl test-verl
	$(BIN)/python -m pytest -m 'not install' tests/clients tests/server/test_openai.py

# Trains with TRL, from an environment of its own.
test-trl: .venv-trl/installed
	.venv-trl/bin/python -m pytest -m clients tests/integrations/trl

# Trains with verl, from an environment of its own. Some of .venv's pytest plug-ins cannot load there.
test-verl: .venv-verl/installed
	.venv-verl/bin/python -m pytest --disable-plugin-autoload -p timeout -m clients tests/integrations/verl

# Runs the tests that lean on other libraries' calls, with the lowest versions that pyproject.toml admits.
# Two are left out: transformers 5.3 imports torch to render a chat, and spells one default as [] where later ones have None.
test-lowest: programs .venv-lowest/installed
	PDRAY_TESTS_NEED_PROGRAMS=1 .venv-lowest/bin/python -m pytest -m 'not install and not clients' @tests/lowest.txt

# Fetches what the tests run and this machine lacks (Prometheus, strace, ip, Triton's interpreter) into .programs.
programs: .venv/dev
	$(BIN)/python -m tests.programs

.venv/runtime: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/dev: .venv/runtime
	$(INSTALL) --editable '.[dev]'
	touch $@

.venv-clients/installed: tests/clients/requirements.txt tests/clients/requirements-no-deps.txt constraints.txt
	$(PYTHON) -m venv .venv-clients
	.venv-clients/bin/pip install --quiet --constraint constraints.txt --requirement tests/clients/requirements.txt
	.venv-clients/bin/pip install --quiet --no-deps --requirement tests/clients/requirements-no-deps.txt
	touch $@

# Each dependency's `>=` becomes an `==`.
.venv-lowest/installed: pyproject.toml
	$(PYTHON) -m venv .venv-lowest
	sed -n '/^dependencies/,/^]/s/^ *"\([a-z0-9-]*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml > .venv-lowest/floors.txt
	.venv-lowest/bin/pip install --quiet --constraint .venv-lowest/floors.txt --editable . openai pytest pytest-timeout
	touch $@

# It borrows .venv's packages, so torch is not installed twice.
.venv-trl/installed: .venv/dev
	$(BIN)/python -m venv .venv-trl
	$(BIN)/python -c '$(SITE_PACKAGES)' > "$$(.venv-trl/bin/python -c '$(SITE_PACKAGES)')/borrowed.pth"
	.venv-trl/bin/pip install --quiet --constraint constraints.txt --editable '.[trl]'
	touch $@

# The same, but verl needs an older transformers than constraints.txt names, and that needs an older kernels.
.venv-verl/installed: .venv/dev tests/integrations/verl/constraints.txt
	$(BIN)/python -m venv .venv-verl
	$(BIN)/python -c '$(SITE_PACKAGES)' > "$$(.venv-verl/bin/python -c '$(SITE_PACKAGES)')/borrowed.pth"
	.venv-verl/bin/pip install --quiet --constraint tests/integrations/verl/constraints.txt --editable '.[verl]' kernels
	rm -rf .venv-verl/lib/python*/site-packages/tests  # verl installs its own, which would hide ours
	touch $@
