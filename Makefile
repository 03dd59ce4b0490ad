PYTHON ?= python3

.PHONY: demo test test-all test-lower-bounds lint docs gpu-check

demo: .venv/.installed
	.venv/bin/augwise demo

test: .venv/.installed-dev
	.venv/bin/pytest -m "not slow"

test-all: test
	.venv/bin/pytest -m slow

# The quick tests, with every dependency at the oldest version that pyproject.toml allows.
test-lower-bounds:
	$(PYTHON) -m venv --clear .venv-lower-bounds
	$(PYTHON) .ci/lower_bounds.py > .venv-lower-bounds/constraints.txt
	.venv-lower-bounds/bin/pip install --constraint .venv-lower-bounds/constraints.txt --editable '.[dev]'
	.venv-lower-bounds/bin/pytest -m "not slow"

docs: .venv/.installed
	.venv/bin/python docs/generate_api.py

# It writes gpu-check.json. MODEL=FOLDER is a local DINOv2-S, and with CIFAR10=FILE.npz it also trains for two minutes.
gpu-check: .venv/.installed-dev
	.venv/bin/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch finds no CUDA device here.')"
	.venv/bin/pytest --numprocesses 0 -k cuda
	.venv/bin/python benchmarks/gpu.py $(CIFAR10) $(if $(MODEL),--model $(MODEL))

lint: .venv/.installed-dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

.venv/.installed: pyproject.toml | .venv/bin/pip
	.venv/bin/pip install --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | .venv/bin/pip
	.venv/bin/pip install --editable '.[dev]'
	touch $@ .venv/.installed

.venv/bin/pip:
	$(PYTHON) -m venv .venv
