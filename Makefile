PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo test lint unit bench reference

demo: $(INSTALLED)
	$(BIN)/fedmeld demo

test: lint
	$(BIN)/pytest -q -n 2

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

unit: $(INSTALLED)
	$(BIN)/pytest -q -n 2 -m "not slow"

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ONLY)

reference: $(INSTALLED)
	$(BIN)/python docs/make_reference.py > docs/reference.md

# The peers' own pins clash with each other, so they come without their dependencies.
$(INSTALLED): pyproject.toml requirements/dev.txt requirements/peers.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements/dev.txt
	$(BIN)/pip install --quiet --no-deps -r requirements/peers.txt -e .
	touch $@
