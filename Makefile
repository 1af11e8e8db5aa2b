PYTHON ?= python3
VENV ?= .venv
LIVE_DIR ?= .live
SECONDS ?= 300
BIN := $(VENV)/bin

.PHONY: demo test test-live lint snapshots fuzz soak

demo: $(VENV)/.base
	@$(BIN)/llmevents demo

test: $(VENV)/.dev
	$(BIN)/pytest -q

# Against real llama.cpp and Ollama servers, which are installed in LIVE_DIR on first use.
test-live: $(VENV)/.dev
	bash tests/live/setup.sh $(LIVE_DIR)
	LIVE_DIR=$(LIVE_DIR) $(BIN)/pytest -q -m live --timeout 600 tests/live

fuzz: $(VENV)/.dev
	$(BIN)/python -m pip install -q atheris
	HYPOTHESIS_PROFILE=long $(BIN)/pytest -q --timeout 0 tests/test_properties.py
	$(BIN)/python tests/stress/fuzz.py -max_total_time=$(SECONDS)

soak: $(VENV)/.dev
	$(BIN)/python tests/stress/soak.py 20000

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

# Rewrites snapshots/. Read the diff before you commit it.
snapshots: $(VENV)/.dev
	$(BIN)/pytest -q --snapshot-update

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "llmevents needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	@touch $@

$(VENV)/.dev: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[dev]'
	@touch $@ $(VENV)/.base
