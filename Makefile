PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint notebooks figures benchmark

run: .venv/.ready
	$(BIN)/perfmodel run -m llama3-70b -s h100-512 -t llama3-70b-pretrain

test: .venv/.ready
	$(BIN)/pytest -n auto

lint: .venv/.ready
	$(BIN)/pip install -q -e ".[lint]"
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

.venv/.ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e ".[test]"
	touch $@
