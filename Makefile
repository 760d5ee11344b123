# Every target first sets up what it needs, in .venv. To use an environment that already has the
# dependencies, name it: `make test VENV=/path`. Nothing is installed there.
# ARGS goes to the target's program: `make bench ARGS="softmax --device cpu"`.

PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.14.1 torchvision==0.29.1

BIN := $(VENV)/bin
ENVIRONMENT := $(if $(filter .venv,$(VENV)),.venv/ready)
export PYTHONPATH := $(CURDIR)/src

.PHONY: test test-slow opinfo fuzz fuzz-asan demo bench plans cliffs bench-packages lint format build clean

# OpenMP threads that spin while they wait make processes that share cores many times slower.
test: build
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n 2 $(ARGS)

test-slow: build $(ENVIRONMENT:ready=ready-with-frameworks)
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n 2 --slow -m slow $(ARGS)

opinfo fuzz: build
	$(BIN)/python tests/sweep.py $@ $(ARGS)

# The executor and the kernels are both instrumented. Kernels leave out the inline assembly, which
# the sanitizer cannot see into.
fuzz-asan: $(ENVIRONMENT)
	CFLAGS=-fsanitize=address $(BIN)/python setup.py --quiet build --force --build-lib build/asan
	PYTHONPATH=build/asan ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
	CC="env -u LD_PRELOAD gcc -fsanitize=address -U__AVX2__ -U__AVX512F__" \
	$(BIN)/python tests/sweep.py fuzz $(ARGS)

demo: build
	$(BIN)/python examples/demo.py $(ARGS)

bench: build $(ENVIRONMENT:ready=ready-with-bench)
	$(BIN)/python -m benchmarks $(ARGS)

plans: build $(ENVIRONMENT:ready=ready-with-bench)
	$(BIN)/python -m benchmarks.plans $(ARGS)

cliffs: build
	mkdir -p build
	$(BIN)/python -m benchmarks.cliffs build/cliffs.jsonl $(ARGS)

bench-packages: build
	$(BIN)/python -m benchmarks.packages $(ARGS)

lint: $(ENVIRONMENT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports --no-cache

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

.venv/ready-with-%: .venv/ready
	PYTHONPATH= .venv/bin/python -m pip install --quiet $(TORCH) --editable '.[$*]'
	touch $@
