PYTHON ?= python3
VENV ?= .venv
LIVE_DIR ?= .live
SECONDS ?= 300
BIN := $(VENV)/bin
# Many tests start Python, which is slow without its bytecode cache.
SUITE := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n 3 --dist loadfile

.PHONY: demo test test-full test-live lint docs snapshots fuzz soak bench

demo: $(VENV)/.base
	@$(BIN)/llmevents demo

# This takes a fixed sample of each exhaustive sweep, and leaves out the slow and browser tests.
test: $(VENV)/.dev
	$(SUITE) $(PYTEST_ARGS)

# This runs every case of each sweep, and every test but the live ones. It needs `.ci/programs`.
test-full: $(VENV)/.dev
	HYPOTHESIS_PROFILE=full $(SUITE) -m 'not live' $(PYTEST_ARGS)

# Against real llama.cpp and Ollama servers, which are installed in LIVE_DIR on first use.
test-live: $(VENV)/.dev
	bash tests/live/setup.sh $(LIVE_DIR)
	LIVE_DIR=$(LIVE_DIR) $(BIN)/pytest -q -m live --timeout 600 tests/live

fuzz: $(VENV)/.dev
	$(BIN)/python -m pip install -q atheris
	HYPOTHESIS_PROFILE=long $(BIN)/pytest -q --timeout 0 tests/engine/test_properties.py
	$(BIN)/python tests/stress/fuzz.py -max_total_time=$(SECONDS)

soak: $(VENV)/.dev
	$(BIN)/python tests/stress/soak.py 20000

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

docs: $(VENV)/.docs
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build

# The last two need redis-server and a display.
bench: $(VENV)/.dev
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/agent.py
	$(BIN)/python benchmarks/many_streams.py
	$(BIN)/python benchmarks/faults.py
	$(BIN)/python benchmarks/partial_json.py
	$(BIN)/python benchmarks/runs.py
	$(BIN)/python benchmarks/chat.py
	$(BIN)/python benchmarks/transforms.py
	$(BIN)/python benchmarks/tap.py
	$(BIN)/python benchmarks/proxy.py
	$(BIN)/python benchmarks/audit.py
	$(BIN)/python benchmarks/audit_commands.py
	$(BIN)/python benchmarks/relay.py
	$(if $(DISPLAY),,$(shell command -v xvfb-run >/dev/null && echo xvfb-run -a)) $(BIN)/python benchmarks/ui.py

# Rewrites snapshots/. Read the diff before you commit it.
snapshots: $(VENV)/.dev
	$(BIN)/pytest -q --snapshot-update

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "llmevents needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	@touch $@

$(VENV)/.docs: $(VENV)/.base
	$(BIN)/python -m pip install -q 'mkdocs<2' mkdocs-material mkdocstrings-python ruff
	@touch $@

$(VENV)/.dev: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[dev]'
	@touch $@ $(VENV)/.base
