BIN := .conda/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile --root-user-action=ignore

# Without cached bytecode, every import of PyTorch takes three times as long.
unexport PYTHONDONTWRITEBYTECODE

# Which builds to install: auto follows this machine's driver, none is for a CPU, and a version such as 12.9 is
# for a login node whose cluster has GPUs. The last choice holds until another is given, as in `make env CUDA=none`.
CUDA := $(or $(patsubst .conda/.cuda-%,%,$(wildcard .conda/.cuda-*)),auto)

.PHONY: env env-all demo test test-gpu lint

# What training needs.
env: .conda/.core

# Also the optional detectors, ONNX, Slurm and the test tools.
env-all: .conda/.all

.conda/.cuda-$(CUDA): environment.yml
	python3 -m venv .bootstrap
	.bootstrap/bin/pip install --quiet 'py-rattler>=0.30,<0.31' pyyaml
	.bootstrap/bin/python scripts/create_env.py environment.yml .conda --cuda $(CUDA)
	rm -rf .bootstrap .conda/.cuda-*
	touch $@

.conda/.core: .conda/.cuda-$(CUDA) setup.py
	$(PIP) --editable .
	touch $@

.conda/.all: .conda/.core
	$(PIP) --editable '.[all,dev]'
	touch $@

demo: env
	$(BIN)/python tools/demo.py

test: env-all
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

test-gpu: env-all
	$(BIN)/python -m pytest -m gpu tests/gpu tests/benchmarks

lint: env-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
