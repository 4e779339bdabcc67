PYTHON ?= python3
VENV ?= .venv
# The newest Airflow and Python that we support. uv finds that Python on PATH, or fetches it.
NEWEST := $(VENV)-newest
NEWEST_PYTHON ?= 3.14
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt

FAST := tests/core tests/provider/unit
# The installed copy's test starts an Airflow, so it is among the live ones.
INSTALLED := tests/product/test_installing.py
LIVE := $(INSTALLED) tests/provider/cluster tests/provider/local
# The tests of what differs between Airflow's versions.
FAST_BY_VERSION := tests/provider/unit $(patsubst %,tests/provider/simulated/test_%.py,failures resuming sharding)
LIVE_BY_VERSION := $(patsubst %,tests/provider/local/test_%.py,actions iterations mapping resuming) tests/provider/upgrade
WORKERS ?= 2
IN_PARALLEL := --numprocesses $(WORKERS) --dist worksteal
# How many generated examples the property tests try, as a share of their full number.
export WF_PROPERTY_SCALE ?= 0.25
WITH_PAGES := $(VENV)/.test $(if $(shell command -v npm),node_modules/.installed)

.PHONY: demo test test-fast test-full test-live test-newest test-versions test-versions-live \
	lowest-environments test-lowest test-lowest-live lint bench

demo: $(VENV)/.demo
	@$(BIN)/python -m dev.demo

test: $(WITH_PAGES)
	$(BIN)/python -m pytest $(IN_PARALLEL) tests/product --ignore $(INSTALLED) tests/provider/simulated $(FAST)
	$(BIN)/python -m pytest -m basic tests/provider/local

test-fast: $(VENV)/.test
	$(BIN)/python -m pytest $(IN_PARALLEL) -m 'not (slow or postgres or browser)' $(or $(ARGS),$(FAST))

test-full: $(WITH_PAGES)
	$(BIN)/python -m pytest -m 'not basic' $(LIVE)

test-live: $(WITH_PAGES)
	$(BIN)/python -m pytest $(or $(ARGS),$(LIVE))

test-newest: $(WITH_PAGES) $(NEWEST)/.test
	WF_OLD_VENV=$(VENV) $(NEWEST)/bin/python -m pytest $(or $(ARGS),tests/core tests/provider)

test-versions:
	$(MAKE) test-newest ARGS="$(IN_PARALLEL) tests/core $(FAST_BY_VERSION)"

test-versions-live:
	$(MAKE) test-newest ARGS="$(LIVE_BY_VERSION)"

# The extra `ai` raises several lower bounds, so it has an environment of its own.
lowest-environments: $(VENV)-lowest/.test $(VENV)-lowest-ai/.test

test-lowest: lowest-environments
	$(VENV)-lowest/bin/python -m pytest $(IN_PARALLEL) tests/core $(addprefix --ignore tests/core/,ai files jobs services) $(ARGS)
	$(VENV)-lowest-ai/bin/python -m pytest $(IN_PARALLEL) tests/core/ai $(ARGS)

test-lowest-live: lowest-environments
	$(VENV)-lowest/bin/python -m pytest tests/lowest

lint: $(VENV)/.test node_modules/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npx --no-install biome ci --error-on-warnings
	npx --no-install tsc

PEER_SERVERS := $(if $(shell command -v micromamba),$(VENV)/temporal) $(if $(shell command -v npm),$(VENV)/restate)

bench: $(VENV)/.bench $(PEER_SERVERS)
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/temporal: | $(BIN)/uv
	micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge temporalio-cli

# Its install script only reports usage.
$(VENV)/restate: | $(BIN)/uv
	npm install --silent --prefix $@ --ignore-scripts --no-package-lock --no-audit --no-fund @restatedev/restate-server@1.8.1

node_modules/.installed: package.json
	npm install --silent --no-package-lock --no-audit --no-fund
	@touch $@

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed. Name one with: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt uv

$(VENV)/.demo: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --compile-bytecode --editable '.[ai]'
	@touch $@

$(VENV)/.test $(VENV)/.bench: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --compile-bytecode --editable '.[$*]'
	@touch $@

$(NEWEST)/.test: pyproject.toml constraints.txt dev/airflow-3.4.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(NEWEST_PYTHON) $(@D)
	awk -F '[=;]' 'NR == FNR { taken[$$1]; next } !($$1 in taken)' dev/airflow-3.4.txt constraints.txt > $(@D)/constraints.txt
	$(BIN)/uv pip install --quiet --python $(@D) --compile-bytecode --constraint $(@D)/constraints.txt \
		--override dev/airflow-3.4.txt --requirement dev/airflow-3.4.txt --editable '.[test]'
	@touch $@

INSTALL_LOWEST = $(BIN)/uv pip install --quiet --python $(@D) --compile-bytecode

# The lower bounds are pinned, or a new release of an indirect dependency could raise them.
$(VENV)-lowest/.test: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml > $(@D)/bounds.txt
	$(INSTALL_LOWEST) --constraint $(@D)/bounds.txt --resolution lowest-direct --editable '.[parquet,postgres]'
	$(INSTALL_LOWEST) --constraint $(@D)/bounds.txt duckdb hypothesis numpy pandas pytest pytest-xdist
	@touch $@

$(VENV)-lowest-ai/.test: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(INSTALL_LOWEST) --resolution lowest-direct --editable '.[ai]'
	$(INSTALL_LOWEST) 'fastmcp-slim[client,server]' hypothesis openai opentelemetry-exporter-otlp opentelemetry-sdk pytest pytest-xdist tiktoken
	@touch $@
