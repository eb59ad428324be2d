PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/.installed
# Many containers set it, and every process would then compile the libraries anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test floors lint bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[dev]"
	@# Importing compiles only the files that are used, on two cores where pip takes one.
	$(BIN)/python -c "import tuneyard.flows, prefect.server.api.server" & \
	$(BIN)/python -c "import tuneyard.methods.sft.method, tuneyard.worker.train"; wait
	touch $@

demo: $(INSTALLED)
	$(BIN)/python flows/sft_flow.py

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# The oldest version that pyproject.toml allows of each dependency, in an environment of its own.
floors: FLOORS ?= $(VENV)/floors
floors: ARGS ?= tests/data/files/test_readers.py tests/methods/sft/test_sft_training.py tests/models/sharing tests/training
floors: $(INSTALLED)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(FLOORS)
	$(BIN)/uv pip install --quiet --python $(FLOORS) --resolution lowest-direct --editable . "pytest>=9.2"
	$(FLOORS)/bin/tuneyard doctor
	$(FLOORS)/bin/python -m pytest $(ARGS)

# For example: make bench ARGS="--data rows.jsonl"
bench: $(INSTALLED)
	$(BIN)/python benchmarks/speed.py $(ARGS)

# The checkout is the package, so mypy reads it through a link that has the package's name.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p $(VENV)/typecheck && ln -sfn "$(CURDIR)" $(VENV)/typecheck/tuneyard
	cd $(VENV)/typecheck && $(BIN)/mypy --config-file tuneyard/pyproject.toml -p tuneyard
	$(BIN)/lint-imports
