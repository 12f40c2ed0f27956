PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint types

demo: .venv/core models/norn-135m
	$(BIN)/python -m norn.scripts.demo models/norn-135m

models/norn-135m: $(wildcard *.py) weights/norn-135m.safetensors | .venv/core
	$(BIN)/norn convert HuggingFaceTB/SmolLM2-135M-Instruct $@ --weights weights/norn-135m.safetensors --overwrite

test: lint types models/norn-135m
	OMP_NUM_THREADS=1 $(BIN)/pytest tests -n 2 --dist loadfile

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy finds a flat package only through a folder that has the package's name.
types: .venv/dev
	mkdir -p .venv/types && ln -sfn "$(CURDIR)" .venv/types/norn
	cd .venv/types && ../bin/mypy --config-file norn/pyproject.toml -p norn

.venv/core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable .
	touch $@

.venv/dev: .venv/core
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
