# Each target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
# The folder of the English Web Treebank, which the last two benchmarks read.
UD_EWT ?= ud_ewt
BIN := $(VENV)/bin
GPU_TESTS := tests/conformance tests/optimizers/test_fused.py tests/optimizers/test_stock.py \
	tests/frameworks/torch/test_precision.py

.PHONY: demo test test-slow test-install test-gpu lint bench

demo: $(VENV)/.demo
	$(BIN)/thinc-shims demo

test: $(VENV)/.dev $(VENV)/peers
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

test-slow: $(VENV)/.dev $(VENV)/peers
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile -m slow

test-install: $(VENV)/.dev $(VENV)/peers
	$(BIN)/pytest -m install tests/test_install.py

# In the active environment, which must have CuPy, pytest and the GPU builds of your frameworks.
test-gpu:
	$(PYTHON) -m pytest --device gpu --frameworks installed $(GPU_TESTS)
	$(PYTHON) -m benchmarks.training --device gpu
	$(PYTHON) -m benchmarks.optimizer --device gpu

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev $(VENV)/peers
	$(BIN)/python -m benchmarks.training --json $(VENV)/speed.json
	$(BIN)/python -m benchmarks.plot $(VENV)/speed.json docs/speed.png
	$(BIN)/python -m benchmarks.first_use
	$(BIN)/python -m benchmarks.optimizer
	$(BIN)/python -m benchmarks.finetuning
	$(BIN)/python -m benchmarks.saving
	$(BIN)/python -m benchmarks.checkpoints
	$(BIN)/python -m benchmarks.parallel
	$(BIN)/python -m benchmarks.hosting
	$(BIN)/python -m benchmarks.export
	$(BIN)/python -m benchmarks.growth
	PYTHONPATH=$(VENV)/peers $(BIN)/python -m benchmarks.transformer $(UD_EWT) --output $(VENV)/taggers
	rm -rf $(VENV)/taggers/*-float32 $(VENV)/taggers/*-int8
	PYTHONPATH=$(VENV)/peers $(BIN)/python -m benchmarks.serving $(UD_EWT) $(VENV)/taggers

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip

# These lie apart, because spaCy would import them in every process.
$(VENV)/peers: | $(BIN)/python
	$(BIN)/pip install --quiet --no-deps --target $@ spacy-transformers==2.0.3 spacy-alignments==0.9.3 \
		spacy-curated-transformers==0.3.1 curated-transformers==0.1.1 curated-tokenizers==0.0.10

$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: setup.cfg constraints.txt | $(BIN)/python
	$(BIN)/pip install --constraint constraints.txt --editable ".[$*]"
	touch $@
