PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
RUNNABLE := $(VENV)/.runnable
INSTALLED := $(VENV)/.installed
# Set it to nothing to install with pip.
UV ?= $(shell command -v uv)
# Many containers set it, and every process would then compile the libraries anew.
unexport PYTHONDONTWRITEBYTECODE

# uv reads none of pip's settings, so it is told where pip would look. Its own variables come first.
# An environment that uv made has no pip to ask.
define AS_PIP_WOULD
import os, subprocess, sys
from ast import literal_eval
listed = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True).stdout.splitlines()
pairs = [line.split("=", 1) for part in ("global.", "install.", ":env:.") for line in listed if line.startswith(part)]
pip = {key.partition(".")[2]: literal_eval(value) for key, value in pairs}
env = {
    "UV_INDEX_URL": pip.get("index-url"),
    "UV_EXTRA_INDEX_URL": " ".join(pip.get("extra-index-url", "").split()),
    "UV_INDEX_STRATEGY": pip.get("extra-index-url") and "unsafe-best-match",
    "UV_FIND_LINKS": ",".join(pip.get("find-links", "").split()),
    "UV_CONSTRAINT": " ".join(pip.get("constraint", "").split()),
    "UV_INSECURE_HOST": " ".join(pip.get("trusted-host", "").split()),
    "SSL_CERT_FILE": pip.get("cert"),
}
offline = ["--no-index"] if pip.get("no-index", "").lower() in ("1", "true", "yes", "on") else []
os.execvpe(sys.argv[1], sys.argv[1:] + offline, {name: value for name, value in env.items() if value} | os.environ)
endef
export AS_PIP_WOULD

define install_package
test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
$(if $(UV),$(BIN)/python -c "$$AS_PIP_WOULD" $(UV) pip install --quiet --python $(BIN)/python --editable "$1",\
$(BIN)/python -m pip install --quiet --upgrade pip && $(BIN)/python -m pip install --quiet --no-compile --editable "$1")
@# Importing compiles only the files that are used, on two cores where pip takes one.
$(BIN)/python -c "import tuneyard.flows, prefect.server.api.server" & \
$(BIN)/python -c "import tuneyard.methods.sft.method, tuneyard.worker.train"; wait
endef

.PHONY: install demo test floors lint bench

install: $(INSTALLED)

$(RUNNABLE): pyproject.toml
	$(call install_package,.)
	touch $@

$(INSTALLED): pyproject.toml
	$(call install_package,.[dev])
	touch $@ $(RUNNABLE)

demo: $(RUNNABLE)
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
