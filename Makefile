PYTHON ?= python3

.PHONY: demo test lint docs

demo: .venv/.installed
	.venv/bin/augwise demo

test: .venv/.installed-dev
	.venv/bin/pytest

docs: .venv/.installed
	.venv/bin/python docs/generate_api.py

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
