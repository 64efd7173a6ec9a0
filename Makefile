PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
BIN := $(VENV)/bin

.PHONY: demo test lint sweep bench

demo: $(VENV)/.installed
	$(BIN)/anyshape demo

test: lint
	$(BIN)/pytest --numprocesses $(JOBS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

sweep: $(VENV)/.installed
	$(BIN)/pytest --numprocesses $(JOBS) -m slow

bench: $(VENV)/.installed
	$(BIN)/python benchmarks/encoder.py
	$(BIN)/python benchmarks/encoder.py --stream batched
	$(BIN)/python benchmarks/hints.py
	$(BIN)/python benchmarks/eager_call.py
	$(BIN)/python benchmarks/startup.py --rounds 21

$(VENV)/.installed: requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --requirement requirements-dev.txt --editable .
	touch $@
