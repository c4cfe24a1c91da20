PYTHON ?= python3
BIN := .venv/bin
MEASUREMENTS ?= ../shared/measurements
FIELD ?= ../shared/field
COMMUNITY ?= ../shared/community
MIXERS := $(foreach table,mamba2 gdn kda dsa dsv4,$(FIELD)/kernels/$(table).csv)
RUNS := $(foreach folder,$(FIELD) $(COMMUNITY),$(folder)/training.csv $(folder)/inference.csv)

.PHONY: run test lint notebooks figures schemas benchmark accuracy left-out calibrate conformance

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

benchmark: .venv/.ready
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/speed.py

accuracy: .venv/.ready
	$(BIN)/python benchmarks/accuracy.py

left-out: .venv/.ready
	$(BIN)/python benchmarks/left_out.py $(MEASUREMENTS) $(FIELD) $(COMMUNITY)

calibrate: .venv/.ready
	grep -E '"id": "(tfde|madmax-dlrm-a)' $(FIELD)/recommenders.jsonl > .venv/recommenders.jsonl
	sed -E 's/("gpu_power_w": [0-9.]+)[^}]*/\1/; s/, "uncapped": "[^"]*"//' $(COMMUNITY)/energy.jsonl > .venv/watts.jsonl
	ln -sfn $(abspath $(COMMUNITY))/models .venv/models
	$(BIN)/perfmodel calibrate $(MEASUREMENTS) $(RUNS) $(COMMUNITY)/rl.jsonl .venv/recommenders.jsonl .venv/watts.jsonl $(MIXERS) --from-priors --out perfmodel/data/fitted.json

conformance: .venv/.ready
	$(BIN)/python benchmarks/conformance/run.py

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
