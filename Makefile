PYTHON ?= python3
BIN := .venv/bin

.PHONY: weights vision-weights gpu gpu-rehearsal demo demo-vision test lint types browser

demo: .venv/core models/norn-135m
	$(BIN)/python -m norn.scripts.chat.demo models/norn-135m

models/norn-135m: $(wildcard *.py) weights/norn-135m.safetensors | .venv/core
	$(BIN)/norn convert HuggingFaceTB/SmolLM2-135M-Instruct $@ --weights weights/norn-135m.safetensors --overwrite

demo-vision: models/norn-smolvlm
	$(BIN)/python -m norn.scripts.vision.demo $< $(PICTURE)

models/norn-smolvlm: $(wildcard *.py) weights/norn-smolvlm.safetensors | .venv/vision
	$(BIN)/norn convert HuggingFaceTB/SmolVLM-256M-Instruct $@ --weights weights/norn-smolvlm.safetensors --overwrite

models/norn-135m-vision: $(wildcard *.py weights/*) | .venv/vision
	$(BIN)/norn convert HuggingFaceTB/SmolLM2-135M-Instruct $@ --weights weights/norn-135m.safetensors \
		--vision google/siglip-base-patch16-224 --projector weights/norn-135m-vision.safetensors --overwrite

# The slowest tests go first, so that both workers end together.
test:
	$(MAKE) -j 2 browser lint types models/norn-135m models/norn-135m-vision models/norn-smolvlm
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/product tests/model tests/test_floors.py tests/lab -n 2 --dist loadfile --no-loadscope-reorder

# The kernels' tests, then the speed tables. It needs an NVIDIA GPU; `make gpu-rehearsal` runs each line on a CPU.
DEVICE := cuda
TABLES := results
WORKERS := 8
PRESET := v20-5b
SCAN := --lengths 4096,65536
LONG := --lengths 4096,32768,131072 --read-up-to 32768
RECALL := --tokens 131072
TIMED := --preset $(PRESET) --device $(DEVICE) --rounds 3 --json $(TABLES)/bench-model-gpu.json

gpu: .venv/dev models/norn-135m
	$(BIN)/python -c "import torch; torch.ones(1, device='$(DEVICE)')"
	$(BIN)/pip install --quiet --no-compile --editable ".[bench]"
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/model/test_fused_*.py tests/model/test_titans_hrr_scan.py \
		tests/model/test_decoding_norn.py tests/model/test_drafts.py -n $(WORKERS) --dist worksteal -k "not compiles"
	$(BIN)/norn bench kernel --device $(DEVICE) $(SCAN) --rounds 3 --no-compile --json $(TABLES)/bench-kernel-gpu.json
	$(BIN)/norn bench model $(TIMED) --sections short
	$(BIN)/norn bench model $(TIMED) --sections long,batch,nf4 $(LONG) --no-compile
	$(BIN)/norn bench memory --device $(DEVICE) --json $(TABLES)/memory-gpu.json
	$(BIN)/norn bench recall models/norn-135m LICENSE --device $(DEVICE) $(RECALL) --json $(TABLES)/bench-recall-gpu.json

gpu-rehearsal:
	$(MAKE) gpu DEVICE=cpu TABLES=runs WORKERS=2 PRESET=small SCAN="--lengths 64" RECALL="--tokens 8192" \
		LONG="--lengths 256,1024 --read-up-to 256"

# The page's tests need Chromium, and `ip` for a network namespace that has only loopback.
browser:
	command -v $${CHROMIUM:-chromium} && command -v ip || { \
		sudo=$$([ $$(id -u) = 0 ] || echo sudo); $$sudo apt-get update -qq && \
		$$sudo apt-get install -y -qq --no-install-recommends chromium iproute2 fonts-dejavu-core; }

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy finds a flat package only through a folder that has the package's name.
types: .venv/dev
	mkdir -p .venv/types && ln -sfn "$(CURDIR)" .venv/types/norn
	cd .venv/types && ../bin/mypy --config-file norn/pyproject.toml -p norn

.venv/core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

.venv/vision: .venv/core
	$(BIN)/pip install --quiet --no-compile --editable ".[vision]"
	touch $@

.venv/dev: .venv/vision
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	touch $@

# Refits weights/. TEXT lists files and folders of text; docs/converting.md gives those behind the shipped file.
weights: .venv/core
	$(BIN)/norn convert HuggingFaceTB/SmolLM2-135M-Instruct models/norn-135m --overwrite \
		$(addprefix --text ,$(TEXT)) --calibration-tokens 131072 --save-weights weights/norn-135m.safetensors

vision-weights: .venv/vision
	$(BIN)/norn convert HuggingFaceTB/SmolVLM-256M-Instruct models/norn-smolvlm --overwrite \
		$(addprefix --text ,$(TEXT)) --calibration-tokens 36864 --save-weights weights/norn-smolvlm.safetensors
