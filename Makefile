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

test: test-quick
	$(BIN)/python -m pytest -m "ray or browser"

# All but the tests that start Ray or a browser, in a process per core.
test-quick: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m "not ray and not browser" --numprocesses auto

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
