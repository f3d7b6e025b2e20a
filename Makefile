PYTHON ?= python3
BIN := .venv/bin

.PHONY: run install test test-slow lint bench

run: .venv/core-installed
	$(BIN)/dingen -m serial_pipeline -c cheetah_vel_prompt_dt

install: .venv/extras-installed

test: install
	$(BIN)/pytest

test-slow: install
	$(BIN)/pytest -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python benchmarks/prompt_dt.py
	$(BIN)/python benchmarks/metadiffuser.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/core-installed: setup.py constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

.venv/extras-installed: setup.py constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e '.[dev,bench,metaworld]'
	touch $@ .venv/core-installed
