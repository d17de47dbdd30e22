PYTHON ?= python3
BIN := .venv/bin
# What an install depends on. The C++ is compiled by it.
PROJECT := pyproject.toml setup.py $(wildcard did_megatron/ops/csrc/*)

.PHONY: demo install test test-slurm test-all lint docs
.NOTPARALLEL:

demo: data/demo/train data/demo/valid
	$(BIN)/did train tiny run.dir=runs/demo data.train=data/demo/train data.valid=data/demo/valid
	$(BIN)/did sample runs/demo -n 6 --top-p 0.8

install: .venv/.installed

test: .venv/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist loadfile

test-slurm: .venv/.installed-dev
	tests/with-slurm $(BIN)/python -m pytest -m 'slurm and not slow' -n 3 --dist worksteal

test-all: .venv/.installed-dev
	$(BIN)/python -m pytest -m 'not slurm' -n 2 --dist loadfile
	tests/with-slurm $(BIN)/python -m pytest -m slurm -n 3 --dist worksteal

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: .venv/.installed
	$(BIN)/python -m launchers.key_reference > docs/recipe-keys.md

data/demo/train data/demo/valid: | .venv/.installed
	$(BIN)/python -m launchers.demo_text data/demo
	$(BIN)/did prepare $@.jsonl --out $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv

.venv/.installed: $(PROJECT) | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/.installed-dev: $(PROJECT) | $(BIN)/pip
	$(BIN)/pip install -e '.[dev]'
	touch $@ .venv/.installed
