PYTHON ?= python3
DEV_PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo test system lint unit wheel bench reference lock

demo: .venv-demo/installed
	.venv-demo/bin/fedmeld demo

test: system lint
	$(BIN)/pytest -q -n 2

system: $(INSTALLED)
	@scripts/system-packages

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

unit: $(INSTALLED)
	$(BIN)/pytest -q -n 2 -m "not slow"

wheel:
	scripts/try-wheel $(PYTHON)

bench: system
	$(BIN)/python -m benchmarks $(ONLY)

reference: $(INSTALLED)
	$(BIN)/python docs/make_reference.py > docs/reference.md

lock: $(INSTALLED)
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.13 --no-header --no-annotate \
		pyproject.toml --group dev -o requirements/dev.txt

# Python starts outside the clone, or pyenv would insist on the version in .python-version.
.venv-demo/installed: pyproject.toml
	cd / && $(PYTHON) -m venv --clear "$(CURDIR)/.venv-demo"
	.venv-demo/bin/pip install --quiet -e .
	@touch $@

.venv/pyvenv.cfg: .python-version
	@$(DEV_PYTHON) -c "" 2>/dev/null || { echo "The tests need $(DEV_PYTHON). Get it from python.org, or with:" \
		"uv python install $(shell cat .python-version)" >&2; exit 1; }
	$(DEV_PYTHON) -m venv --clear .venv

# The peers' own pins clash with each other, so they come without their dependencies. pfl also pins an old Python.
$(INSTALLED): .venv/pyvenv.cfg pyproject.toml requirements/dev.txt requirements/peers.txt
	$(BIN)/pip install --quiet --no-deps -r requirements/dev.txt -e .
	$(BIN)/pip install --quiet --no-deps --ignore-requires-python -r requirements/peers.txt
	@touch $@
