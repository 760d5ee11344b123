# Every target first sets up what it needs, in .venv. To use an environment that already has the
# `dev` dependencies, name it: `make test VENV=/path`. Nothing is installed there.
# ARGS goes to the target's program: `make bench ARGS="softmax --device cpu"`.

PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.14.1 torchvision==0.29.1

BIN := $(VENV)/bin
ENVIRONMENT := $(if $(filter .venv,$(VENV)),.venv/ready)
export PYTHONPATH := $(CURDIR)/src

.PHONY: test demo bench lint format build clean

# OpenMP threads that spin while they wait make processes that share cores many times slower.
test: build
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n 2 $(ARGS)

demo: build
	$(BIN)/python examples/demo.py $(ARGS)

bench: build
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(ENVIRONMENT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

format: $(ENVIRONMENT)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# The executor, and the metadata by which torch finds the backend, both under src/.
build: $(ENVIRONMENT)
	$(BIN)/python setup.py --quiet egg_info build_ext --inplace

clean:
	rm -rf build dist src/*.egg-info src/braze/runtime/*.so

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	PYTHONPATH= .venv/bin/python -m pip install --quiet $(TORCH) --editable '.[dev]'
	touch $@
