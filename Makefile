BIN := .conda/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile --root-user-action=ignore

# Without cached bytecode, every import of PyTorch takes three times as long.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: env env-all demo test lint

# What training needs.
env: .conda/.core

# Also the optional detectors, ONNX, Slurm and the test tools.
env-all: .conda/.all

.conda/.conda-packages: environment.yml
	python3 -m venv .bootstrap
	.bootstrap/bin/pip install --quiet 'py-rattler>=0.30,<0.31' pyyaml
	.bootstrap/bin/python scripts/create_env.py environment.yml .conda
	rm -r .bootstrap
	touch $@

.conda/.core: .conda/.conda-packages setup.py
	$(PIP) --editable .
	touch $@

.conda/.all: .conda/.core
	$(PIP) --editable '.[all,dev]'
	touch $@

demo: env
	$(BIN)/python tools/demo.py

test: env-all
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: env-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
