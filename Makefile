PYTHON ?= python3
BIN := .venv/bin
GPU_PYTHON ?= $(if $(wildcard wheels/*.whl),$(PYTHON),.venv-gpu/bin/python)
# The Python and the processor of the machine for which `make gpu-wheels` gathers.
WHEELS_PYTHON ?= 3.12
WHEELS_MACHINE ?= x86_64
CUDA ?= 13
# The declared lower bounds, as exact versions. torch is left out: its old releases on PyPI bring
# gigabytes of CUDA libraries.
LOWEST := $(shell grep -oE '"(array-api-compat|jax|numba|numpy|scipy)>=[0-9.]+"' pyproject.toml | sed 's/>=/==/')

.PHONY: test test-all test-cupy soak lowest lint demo docs package bench gpu gpu-wheels

test: .venv/.dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 -m "not slow"

test-all: .venv/.dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8

# CuPy's real wheel on two mock GPUs, which need x86-64 Linux and g++. See docs/developers/testing.md.
ON_MOCK := PYTHONPATH="$(CURDIR)/tests/mock_cuda" OPENBLAS_NUM_THREADS=1 "$(CURDIR)/.venv-cupy/bin/python"
JOBS ?= 2
CASES ?= 500

test-cupy: .venv-cupy/.installed
	$(ON_MOCK) -m pytest -q -n $(JOBS) -m gpu
	cd tests && $(ON_MOCK) -m soak --gpu --library numpy --cases $(CASES) --jobs $(JOBS)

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
	$(GPU_PYTHON) -m asv_bench.gpu.unpack wheels build/unpacked
	PYTHONPATH="$(CURDIR)/src:$(CURDIR)/build/unpacked$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(GPU_PYTHON) -m asv_bench.gpu $(ARGS)

# For a GPU machine without a network. Copy wheels/ there with the clone, and `make gpu` uses it.
gpu-wheels: .venv/.package
	rm -rf wheels
	$(BIN)/python -m pip download --quiet --group offline --no-deps --only-binary :all: --dest wheels \
		--python-version $(WHEELS_PYTHON) \
		$(foreach glibc,2014 _2_17 _2_24 _2_26 _2_27 _2_28,--platform manylinux$(glibc)_$(WHEELS_MACHINE))
	du -sh wheels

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

# With CuPy in .venv, `make test` would import it, and find no GPU.
.venv-cupy/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-cupy
	.venv-cupy/bin/python -m pip install --quiet "pip>=25.1"
	.venv-cupy/bin/python -m pip install --quiet --no-compile --group mock-cuda --editable .
	touch $@

.venv-lowest/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/python -m pip install --quiet "pip>=25.1"
	.venv-lowest/bin/python -m pip install --quiet --no-compile --group lowest --editable . $(LOWEST)
	touch $@
