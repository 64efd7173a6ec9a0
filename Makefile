PYTHON ?= python3
VENV ?= .venv
LIBRARIES_VENV ?= .venv-libraries
VERSIONS ?= .venv-versions
ARM ?= .venv-arm
JOBS ?= 2
SEEDS ?= 0:20000
BIN := $(VENV)/bin

.PHONY: demo test quick-tests lint sweep fuzz fuzz-python soak conformance architectures bench libraries versions arm

demo: $(VENV)/.installed
	$(BIN)/anyshape demo

test: lint quick-tests

quick-tests: $(VENV)/.installed
	$(BIN)/pytest --numprocesses $(JOBS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

sweep: $(VENV)/.installed
	$(BIN)/pytest --numprocesses $(JOBS) -m slow

fuzz: $(VENV)/.installed
	PYTHONPATH=tests $(BIN)/python -m fuzz $(SEEDS) $(ARGS)

fuzz-python: SEEDS = 0:5000
fuzz-python: $(VENV)/.installed
	PYTHONPATH=tests $(BIN)/python -m fuzz_python $(SEEDS) --jobs $(JOBS)

soak: $(VENV)/.installed
	$(BIN)/python conformance/soak.py $(ARGS)

conformance: $(VENV)/.installed
	$(BIN)/python conformance/operators.py --samples 12 --table

architectures: $(VENV)/.installed
	$(BIN)/python conformance/architectures.py $(ARGS)

# With ARGS, such as "--ends lowest", only those environments run.
versions: $(VERSIONS)/uv/.installed
	$(VERSIONS)/uv/bin/python conformance/versions/main.py $(VERSIONS) $(ARGS)

# With ARGS, such as "--processors cortex-a72 --checks saved_files", only those run.
arm: $(VENV)/.installed $(ARM)/.arm-installed
	$(BIN)/python conformance/arm/main.py $(ARM) $(ARGS)

# With ARGS, such as "--streams chain --contenders openvino anyshape", only that comparison runs.
bench: $(VENV)/.peers-installed
	$(BIN)/python benchmarks/peers/main.py $(ARGS)
ifndef ARGS
	$(BIN)/python benchmarks/peers/decoding.py
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/hints.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/first_calls.py
	$(BIN)/python benchmarks/eager_call.py
	-$(BIN)/python benchmarks/layers.py
	-$(BIN)/python benchmarks/memory_bound.py
	$(BIN)/python benchmarks/startup.py --rounds 21
endif

# With ARGS, such as "raft gat", only those cases run.
libraries: $(LIBRARIES_VENV)/.libraries-installed
	$(LIBRARIES_VENV)/bin/python benchmarks/libraries/main.py $(ARGS)

$(VENV)/.installed: requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --requirement requirements-dev.txt --editable .
	touch $@

# Without this flag, GCC 12 drops the stores that configure AMX in llama.cpp, which then crashes.
$(VENV)/.peers-installed: export CXXFLAGS += -fno-tree-dse -fno-dse
$(VENV)/.peers-installed: $(VENV)/.installed requirements-bench.txt
	$(BIN)/pip install --quiet --requirement requirements-dev.txt --requirement requirements-bench.txt
	$(BIN)/pip uninstall --quiet --yes openvino-telemetry
	touch $@

$(VERSIONS)/uv/.installed:
	$(PYTHON) -m venv $(VERSIONS)/uv
	$(VERSIONS)/uv/bin/pip install --quiet uv
	touch $@

$(ARM)/.arm-installed: conformance/arm/install.sh requirements-dev.txt pyproject.toml | $(VENV)/.installed
	conformance/arm/install.sh $(ARM) $(BIN)/python
	touch $@

$(LIBRARIES_VENV)/.libraries-installed: requirements-libraries.txt pyproject.toml
	$(PYTHON) -m venv $(LIBRARIES_VENV)
	$(LIBRARIES_VENV)/bin/pip install --quiet --requirement requirements-libraries.txt --editable .
	touch $@
