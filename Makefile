PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OVERLAYS := $(VENV)/overlays
OVERLAY_NAMES := genai aarch64/python openvino webgpu oldest headers
TORCH := torch==2.13.0
TORCH_CPU_INDEX := https://download.pytorch.org/whl/cpu
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
DATA ?= sample
PRECISIONS ?= fp32,int8
PROVIDER ?= cuda
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find gpiqa_ort/kernels -name '*.[ch]')
OLDEST_ORT_VERSION := $(shell sed -n 's/.*"onnxruntime>=\([0-9.]*\)".*/\1/p' pyproject.toml)
# The pytest workers use every core, so torch gets one thread per worker.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadgroup

export ORT_DISABLE_TELEMETRY := 1
# Compiling every module takes minutes, so Python caches the bytecode of those that it imports.
INSTALL := install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo install-tests test lint test-reference test-oldest test-gpu bench

demo: $(VENV)/.product
	$(BIN)/gpiqa sweep $(MODEL) --data $(DATA) --precisions $(PRECISIONS) --no-bench --out runs/demo

install-tests: $(VENV)/.tools $(addprefix $(OVERLAYS)/,$(OVERLAY_NAMES))

test: install-tests
	$(PYTEST)

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

test-reference: $(VENV)/.tools
	GPIQA_EVERY_REFERENCE=1 $(BIN)/pytest tests/integration/test_reference.py

test-oldest: install-tests
	PYTHONPATH=$(abspath $(OVERLAYS))/oldest $(PYTEST)

test-gpu: $(VENV)-gpu/.product | runs/smol-fp16 runs/smol-fp32 runs/smol-int4-fp16
	$(VENV)-gpu/bin/python -m tests.support.check_provider $(PROVIDER) $(DATA) $| --checkpoint $(MODEL)

bench: $(VENV)/.product
	$(BIN)/python -m bench completion

runs/smol-int4-fp16: | $(VENV)/.product
	$(BIN)/gpiqa export $(MODEL) --precision int4 --quick --activations fp16 --out $@

runs/smol-%: | $(VENV)/.product
	$(BIN)/gpiqa export $(MODEL) --precision $* --out $@

.PRECIOUS: %/bin/pip
%/bin/pip:
	$(PYTHON) -m venv $*

# On Linux, PyPI's torch is the CUDA build, of several GB. The CPU build also satisfies $(TORCH).
# Its dependencies come from PyPI in the next step, as does torch if this index is unreachable.
$(VENV)/.torch: | $(BIN)/pip
	$(BIN)/pip $(INSTALL) --no-deps --retries 0 --timeout 5 --index-url $(TORCH_CPU_INDEX) $(TORCH) \
		|| echo "torch's CPU index is unreachable; using pip's default index"
	touch $@

$(VENV)/.product: $(BUILD_INPUTS) | $(VENV)/.torch
	$(BIN)/pip $(INSTALL) $(TORCH) --editable '.[export]'
	touch $@

$(VENV)/.tools: $(BUILD_INPUTS) | $(VENV)/.torch
	$(BIN)/pip $(INSTALL) $(TORCH) --editable '.[export,ray,lm-eval,dev]'
	touch $@ $(VENV)/.product

# onnxruntime and onnxruntime-gpu write the same files, so uninstall both before installing one.
$(VENV)-gpu/.product: $(BUILD_INPUTS) | $(VENV)-gpu/bin/pip
	$(@D)/bin/pip $(INSTALL) --editable . torch transformers
	$(@D)/bin/pip uninstall --quiet --yes onnxruntime onnxruntime-gpu
	$(@D)/bin/pip $(INSTALL) 'onnxruntime-gpu[cuda,cudnn]'
	touch $@

# Test dependencies that conflict with the environment. If an install fails, its tests are skipped.
$(OVERLAYS)/genai: | $(BIN)/pip
	-$(BIN)/pip $(INSTALL) --no-warn-conflicts --target $@ 'transformers>=5' onnxruntime-genai

$(OVERLAYS)/openvino: PACKAGE := onnxruntime-openvino
$(OVERLAYS)/webgpu: PACKAGE := onnxruntime-ep-webgpu
$(OVERLAYS)/oldest: PACKAGE := onnxruntime==$(OLDEST_ORT_VERSION)
$(addprefix $(OVERLAYS)/,openvino webgpu oldest): | $(BIN)/pip
	-$(BIN)/pip $(INSTALL) --no-deps --target $@ $(PACKAGE)

# After aarch64, because two micromamba processes contend for the lock on the package cache.
$(OVERLAYS)/headers: | $(OVERLAYS)/aarch64/python
	-micromamba create --yes --quiet --no-deps -c conda-forge -p $(abspath $@) onnxruntime-cpp

# qemu-user, and an aarch64 Python with ONNX Runtime.
$(OVERLAYS)/aarch64/python: tests/support/setup_aarch64.sh | $(BIN)/pip
	-PYTHON=$(abspath $(BIN))/python $< $(@D)
