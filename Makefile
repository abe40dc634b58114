PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test bench gpu docs

demo: .venv/demo.installed
	@$(BIN)/python notebooks/run.py notebooks/digits.ipynb

test: .venv/dev.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/pytest -n auto --maxprocesses 8

bench: .venv/dev.installed
	$(BIN)/python -m benchmarks $(ONLY)

# It installs nothing, since a machine with a GPU has its own torch, and may have no network.
gpu:
	$(PYTHON) -m tests.devices
	$(PYTHON) -m benchmarks.cuda

docs: .venv/dev.installed
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# One stamp for each extra of pyproject.toml.
.venv/%.installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
