# Each target sets up what it needs in $(VENV), with the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# A machine with a GPU gets a CUDA build of torch. For another CUDA version than PyPI's, name its index in TORCH_INDEX.
GPUS := $(shell nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU')
ifeq ($(GPUS),0)
READY := $(VENV)/.ready
TORCH := -c constraints.txt torch==2.13.0
else
READY := $(VENV)/.ready-cuda
# `===` leaves out a build that is marked +cpu.
TORCH := $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX) --force-reinstall torch==2.13.0,-c constraints.txt torch===2.13.0)
endif
LLM_ASR := $(VENV)/llm_asr

.PHONY: demo test test-matrix test-gpu lint bench docs

demo: $(READY)
	$(BIN)/ds-train demo

test: $(READY)
	$(BIN)/pytest -q -n 2

# LLM-ASR needs transformers 4, so that is installed beside the environment and put in front of it.
test-matrix: $(READY) $(LLM_ASR) $(VENV)/openai_whisper
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(abspath $(LLM_ASR)) $(BIN)/pytest -q -p xdist.plugin -n 2 -m matrix -k llm_asr
	$(BIN)/pytest -q -n 2 -m matrix -k "not llm_asr"

# Needs a GPU, and no recordings. The benchmark runs even if a test fails.
test-gpu: $(READY) $(VENV)/torchaudio
	$(BIN)/pytest -q -n auto --maxprocesses 12 --dist load -m gpu; status=$$?; \
	TORCHAUDIO_DIR=$(abspath $(VENV)/torchaudio) $(BIN)/python -m benchmarks.steps --only gpu && exit $$status

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs DS_TRAIN_FSDD. Options go in ARGS; see docs/performance.md.
bench: $(READY) $(VENV)/torchaudio
	TORCHAUDIO_DIR=$(abspath $(VENV)/torchaudio) $(BIN)/python -m benchmarks.steps
	TORCHAUDIO_DIR=$(abspath $(VENV)/torchaudio) $(BIN)/python -m benchmarks.throughput $(ARGS)
	$(BIN)/python -m benchmarks.footprint
	$(BIN)/python -m benchmarks.shards
	TORCHAUDIO_DIR=$(abspath $(VENV)/torchaudio) $(BIN)/python -m benchmarks.sharding

docs: $(READY)
	$(BIN)/python -m docs.make_settings > docs/settings.md

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q $(TORCH)
ifneq ($(GPUS),0)
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else \
		f'torch {torch.__version__} cannot use these GPUs. Set TORCH_INDEX to the index of a build for your driver.')"
endif
	$(BIN)/pip install -q -c constraints.txt -e '.[funasr,whisper,onnx,ct2,sherpa,parquet,wandb,dev]'
	$(BIN)/pip install -q --no-deps funasr_onnx==0.4.3  # its extra pins an old numpy, which it does not need
	touch $@

$(LLM_ASR): | $(READY)
	$(BIN)/pip install -q --no-deps --target $@ transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2 \
		openai-whisper==20250625

# For FunASR's own Whisper class. Its dependencies would bring a compiler for GPUs, which it does not need.
$(VENV)/openai_whisper: | $(READY)
	$(BIN)/pip install -q --no-deps --target $@ openai-whisper==20250625

$(VENV)/torchaudio: | $(READY)
	$(BIN)/pip install -q --no-deps --target $@ torchaudio==2.11.1
