PYTHON ?= python3
BIN := .venv/bin

.PHONY: test soak lint demo docs package bench

test: .venv/.dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8

# For example: make soak ARGS="--jobs 8"
soak: .venv/.dev
	cd tests && ../$(BIN)/python -m soak --cases 100000 $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: .venv/.dev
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

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each dependency group. pip reads groups from 25.1 on.
.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --group $* --editable .
	touch $@
