# Each target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
# The folder of the English Web Treebank, which the last two benchmarks read.
UD_EWT ?= ud_ewt
BIN := $(VENV)/bin
GPU_TESTS := tests/conformance tests/optimizers/test_fused.py tests/optimizers/test_stock.py \
	tests/frameworks/torch/test_precision.py tests/spacy/test_gpu.py tests/distributed/test_gpu.py
GPU_PYTEST := $(PYTHON) -m pytest --device gpu --frameworks installed --continue-on-collection-errors
# These need no package that the frameworks don't bring.
CORE_TESTS := tests/conformance tests/optimizers tests/registry tests/storage tests/hosting/test_fidelity.py \
	tests/hosting/test_recomputing.py tests/frameworks/jax/test_function.py

.PHONY: demo test test-processes test-slow test-install test-gpu test-versions lint docs bench

demo: $(VENV)/.demo
	$(BIN)/thinc-shims demo

test: $(VENV)/.dev $(VENV)/peers
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -m "not (slow or install or processes)"

test-processes: $(VENV)/.dev $(VENV)/peers
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -m "processes and not slow"

test-slow: $(VENV)/.dev $(VENV)/peers
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile -m slow

test-install: $(VENV)/.dev $(VENV)/peers
	$(BIN)/pytest -m install tests/test_install.py

# In the active environment, which must have CuPy, pytest and the GPU builds of your frameworks.
test-gpu:
	$(MAKE) --keep-going gpu-tests gpu-tf32 gpu-bench

gpu-tests:
	OMP_NUM_THREADS=1 timeout 300 $(GPU_PYTEST) -n 6 $(GPU_TESTS)

gpu-tf32:
	NVIDIA_TF32_OVERRIDE=1 timeout 60 $(GPU_PYTEST) tests/conformance/test_gpu_tools.py -k export

gpu-bench:
	timeout 110 $(PYTHON) -m benchmarks.gpu

# The core suite in two throwaway environments, which download some 10 GB.
test-versions:
	$(MAKE) --keep-going versions-oldest versions-newest

# NNX needs a newer Flax than the oldest, so there Equinox stands for JAX. Flax 0.12.12 fails to
# import under JAX 0.12.2.
versions-oldest: WITH = 3.10 lowest-direct equinox
versions-newest: WITH = 3.13 highest jax
versions-oldest versions-newest: versions-%: $(VENV)/.uv
	$(BIN)/uv venv --quiet --clear --python $(word 1, $(WITH)) $(VENV)/$*
	@# TensorFlow comes first, or the newest h5py would hold it back.
	$(BIN)/uv pip install --quiet --python $(VENV)/$* --resolution $(word 2, $(WITH)) --only-binary :all: \
		"tensorflow>=0" "jax>=0,!=0.12.2" --no-binary thinc-shims --editable ".[torch,tensorflow,jax,paddle]"
	$(BIN)/uv pip install --quiet --python $(VENV)/$* equinox hypothesis psutil pytest pytest-xdist safetensors
	$(BIN)/uv pip list --python $(VENV)/$* | grep -E '^(torch|tensorflow|keras|jax|flax|paddlepaddle|thinc|numpy) '
	OMP_NUM_THREADS=1 $(VENV)/$*/bin/pytest -n 2 --dist loadfile \
		--frameworks torch,keras,tf_module,paddle,$(word 3, $(WITH)) $(CORE_TESTS)
	rm -rf $(VENV)/$*

$(VENV)/.docs: constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt mkdocs mkdocstrings-python
	touch $@

$(VENV)/.uv: | $(BIN)/python
	$(BIN)/pip install --quiet uv
	touch $@

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	$(BIN)/mkdocs build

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
