PYTHON ?= python3
BIN := .venv/bin
GPU_PYTHON ?= .venv-gpu/bin/python
CUDA ?= 13
# The declared lower bounds, as exact versions. torch is left out: its old releases on PyPI bring
# gigabytes of CUDA libraries.
LOWEST := $(shell grep -oE '"(array-api-compat|jax|numba|numpy|scipy)>=[0-9.]+"' pyproject.toml | sed 's/>=/==/')

.PHONY: test test-all soak lowest lint demo docs package bench gpu

test: .venv/.dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 -m "not slow"

test-all: .venv/.dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8

# For example: make soak ARGS="--jobs 8"
soak: .venv/.dev
	cd tests && ../$(BIN)/python -m soak --cases 100000 $(ARGS)

# A quick part of the suite at the lowest versions. Each numba needs a cache of its own.
lowest: .venv-lowest/.installed
	NUMBA_CACHE_DIR=.venv-lowest/cache .venv-lowest/bin/python -m pytest -q -n 2 --dist loadfile \
		tests/exact/test_certify.py tests/sinkhorn/test_sinkhorn.py tests/costs/test_clouds.py \
		tests/distances/test_wasserstein.py -k "numpy and float64 or lp_lies and jax and float32"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: .venv/.demo
	$(BIN)/python examples/demo.py

# The manual starts at build/html/docs/index.html. Building it runs every example.
docs: .venv/.docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . build/html

# The wheel is built from the sdist, so a file that is missing from either shows.
package: .venv/.package
	rm -rf dist
	$(BIN)/python -m build --quiet
	$(BIN)/python .ci/check_package.py dist/*.whl

# For example: make bench ARGS="sinkhorn batches"
bench: .venv/.bench
	$(BIN)/python -m asv_bench $(ARGS)

# Tests and benchmarks on this machine's GPU. For an environment of your own: make gpu GPU_PYTHON=python
gpu: $(if $(filter .venv-gpu/%,$(GPU_PYTHON)),.venv-gpu/.installed)
	$(GPU_PYTHON) -m asv_bench.gpu $(ARGS)

.venv-gpu/.installed: pyproject.toml
	@nvidia-smi -L || (echo "No NVIDIA GPU was found: nvidia-smi is missing, or lists none." && false)
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/python -m pip install --quiet "pip>=25.1"
	.venv-gpu/bin/python -m pip install --quiet --group gpu --editable ".[cuda$(CUDA)]" "jax[cuda$(CUDA)]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each dependency group. pip reads groups from 25.1 on.
.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --group $* --editable .
	touch $@

.venv-lowest/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/python -m pip install --quiet "pip>=25.1"
	.venv-lowest/bin/python -m pip install --quiet --no-compile --group lowest --editable . $(LOWEST)
	touch $@
