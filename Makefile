PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
MEASUREMENTS ?= ../shared/measurements
FIELD ?= ../shared/field
COMMUNITY ?= ../shared/community
MIXERS := $(foreach table,mamba2 gdn kda dsa dsv4,$(FIELD)/kernels/$(table).csv)
RUNS := $(foreach folder,$(FIELD) $(COMMUNITY),$(folder)/training.csv $(folder)/inference.csv)

.PHONY: run test test-extras test-browser lint notebooks figures schemas benchmark accuracy left-out calibrate conformance

run: .venv/.ready
	$(BIN)/perfmodel run -m llama3-70b -s 4xh100

test: .venv/.ready
	$(BIN)/pytest -n auto

# A CPU build of PyTorch is enough. TORCH is what pip is given to install it.
test-extras:
	$(PYTHON) -m venv .venv/extras
	.venv/extras/bin/pip install -q $(TORCH)
	.venv/extras/bin/pip install -q -e ".[torch,chakra]" pytest transformers
	.venv/extras/bin/pip install -q --no-deps mlc-chakra
	.venv/extras/bin/pytest tests/capture/test_from_torch.py tests/report/test_chakra.py -k "test_from_torch or own_reader"

# It needs Chromium on the PATH.
test-browser: .venv/.ready
	$(BIN)/pip install -q -e ".[browser]"
	PERFMODEL_BROWSER=required $(BIN)/pytest tests/report/test_page_in_browser.py

notebooks: .venv/.ready
	$(BIN)/pip install -q -e ".[notebooks]"
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/jupyter-execute --timeout=120 notebooks/*.ipynb

figures: .venv/.ready
	$(BIN)/python figures/gallery/draw.py

schemas: .venv/.ready
	for kind in model system task; do $(BIN)/perfmodel schema $$kind > schemas/$$kind.json; done

benchmark: .venv/.ready
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/speed.py $(if $(AGAINST),--against $(AGAINST))

accuracy: .venv/.ready
	$(BIN)/python benchmarks/accuracy.py

left-out: .venv/.ready
	$(BIN)/python benchmarks/left_out.py $(MEASUREMENTS) $(FIELD) $(COMMUNITY)

calibrate: .venv/.ready
	grep -E '"id": "(tfde|madmax-dlrm-a)' $(FIELD)/recommenders.jsonl > .venv/recommenders.jsonl
	sed -E 's/("gpu_power_w": [0-9.]+)[^}]*/\1/' $(COMMUNITY)/energy.jsonl > .venv/watts.jsonl
	ln -sfn $(abspath $(COMMUNITY))/models .venv/models
	$(BIN)/perfmodel calibrate $(MEASUREMENTS) $(RUNS) $(COMMUNITY)/rl.jsonl .venv/recommenders.jsonl .venv/watts.jsonl $(MIXERS) --from-priors --out perfmodel/data/fitted.json
	$(BIN)/pytest tests/validation/test_shipped_constants.py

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
