PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint notebooks figures schemas benchmark

run: .venv/.ready
	$(BIN)/perfmodel run -m llama3-70b -s h100-512 -t llama3-70b-pretrain

test: .venv/.ready
	$(BIN)/pytest -n auto

notebooks: .venv/.ready
	$(BIN)/pip install -q -e ".[notebooks]"
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/jupyter-execute --timeout=120 notebooks/*.ipynb

figures: .venv/.ready
	$(BIN)/python figures/gallery/draw.py

schemas: .venv/.ready
	for kind in model system task; do $(BIN)/perfmodel schema $$kind > schemas/$$kind.json; done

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
