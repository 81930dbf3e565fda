PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PLUGINS := $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))

.PHONY: demo test check docs bench

demo: .venv/.installed ## Learn a safe set, check it, certify a filter and try it
	$(BIN)/safety-sb3 demo

test: .venv/.installed-dev ## Run the tests
	$(BIN)/python -m pytest -n 2

check: .venv/.installed-dev ## Lint, check types and imports, and build the docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build --strict

docs: .venv/.installed-dev ## Serve the docs on this machine
	$(BIN)/mkdocs serve

bench: .venv/.installed-dev ## Measure the tables of docs/benchmarks.md anew
	$(INSTALL) --editable '.[bench]'
	$(BIN)/python -m tests.benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv; the first time takes a few minutes."
	$(INSTALL) --editable .
	@touch $@

.venv/.installed-dev: pyproject.toml $(PLUGINS:=/pyproject.toml) constraints.txt | $(BIN)/python
	@echo "Installing into .venv with the development tools; the first time takes a few minutes."
	$(INSTALL) --editable '.[dev,docs,onnx,tune]' $(addprefix --editable ,$(PLUGINS))
	@touch .venv/.installed $@
