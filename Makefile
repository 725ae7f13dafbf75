PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo docs test test-quick lint

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev,onnx,serve]'
	touch $@

demo: install
	$(BIN)/raymiml demo

docs: install
	$(BIN)/python -m tests.api_reference

# A process per core.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --dist loadgroup

test: install
	$(PYTEST) --durations 25

test-quick: install
	$(PYTEST) -m "not ray and not browser"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
