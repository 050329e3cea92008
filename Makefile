PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
COMMIT ?= HEAD

.PHONY: demo test slow lint bench gpu compare kills slurm oldest

demo: $(VENV)/.has-base
	$(BIN)/fedrun -m algo=fedavg,fedpa data=least_squares client.epochs=41 server.lr=0.3 rounds=20 \
		'seed=range(1,6)' name=demo
	$(BIN)/fedrun report outputs/demo --last 5 --paths --format html > outputs/demo/report.html
	@echo "Open file://$(CURDIR)/outputs/demo/report.html in a browser."

test: $(VENV)/.has-dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -m 'not slow'

slow: $(VENV)/.has-dev
	$(BIN)/pytest -n auto --maxprocesses 4 -m slow

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.has-bench
	$(BIN)/python benchmarks/bench.py

gpu: $(VENV)/.has-dev $(VENV)/.has-bench
	$(BIN)/python -c "import torch; torch.cuda.init()"
	$(BIN)/pytest -m cuda -n 4
	$(BIN)/python benchmarks/bench.py pfl --repeats 1

compare: $(VENV)/.has-base
	$(BIN)/python checks/compare.py $(COMMIT) $(if $(FP64),--fp64)

kills: $(VENV)/.has-dev
	FEDRUN_TEST_KILLS=300 $(BIN)/pytest -n auto --maxprocesses 4 tests/runs/test_kills.py

slurm: $(VENV)/.has-dev
	$(BIN)/python checks/slurm.py

oldest:
	$(PYTHON) checks/lower_bounds.py $(VENV)/oldest -n auto --maxprocesses 4

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# One marker for each set of extras, so that pip runs again only when pyproject.toml changes.
$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet $(PIP_FLAGS) --editable '.$(if $(filter base,$*),,[$*])'
	touch $@
