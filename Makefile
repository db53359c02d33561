PYTHON ?= python3
VENV ?= .venv
VENVS ?= build/venvs
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

# Runs a pytest command in several processes, and fails if any does.
in_shards = seq 0 $$(($(1) - 1)) | OMP_WAIT_POLICY=passive xargs -P $(1) -I{} $(2) -q -p no:cacheprovider --shard {}/$(1)
INTERPRETED := env OMP_NUM_THREADS=1 TRITON_INTERPRET=1 FUSESTEP_BACKEND=triton
GPU_SHARDS ?= 8
GPU_TESTS = tests/gpu $(shell grep -l '^pytestmark = pytest.mark.gpu' tests/*.py)

.PHONY: test test-interpreted gpu-check docs demo bench soak sanitize test-versions wheel-check clean

test: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(if $(ARGS),$(BIN)/pytest $(ARGS),$(call in_shards,2,$(BIN)/pytest))
	test -n '$(ARGS)' -o "$$(uname)" != Linux || $(MAKE) test-interpreted

test-interpreted: $(INSTALLED)
	$(call in_shards,2,$(INTERPRETED) $(BIN)/pytest $(GPU_TESTS) $(ARGS))

# Uses $(PYTHON) as it is, and no network. Most of its time is Triton's compiling, which the shards share.
gpu-check: SHELL := bash
gpu-check: OUT ?= out
gpu-check:
	$(PYTHON) setup.py --quiet build_ext --inplace
	mkdir -p $(OUT)
	export PYTHONPATH=$(CURDIR)/src PYTHONUNBUFFERED=1; set -o pipefail; { \
	    $(PYTHON) -c 'import torch, triton; print(torch.cuda.get_device_name(), "with Triton", triton.__version__)' || exit; \
	    $(PYTHON) -m benchmarks --tables gpu_step gpu_clip; timed=$$?; \
	    $(call in_shards,$(GPU_SHARDS),$(PYTHON) -m pytest --gpu --tb=short $(GPU_TESTS)) && test $$timed = 0; \
	} 2>&1 | tee $(OUT)/gpu-check.md

docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict --site-dir build/site

demo: $(INSTALLED)
	$(BIN)/python examples/train_gpt.py $(ARGS)

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(INSTALLED)
	SOAK_EXAMPLES=$${SOAK_EXAMPLES:-5000} SOAK_SEED=$${SOAK_SEED:-$$(date +%s)} $(BIN)/pytest tests/test_stateful.py -s

# Linux and GCC. Python keeps memory until exit by design, so leaks are left to tests/test_leaks.py.
sanitize: $(INSTALLED)
	rm -rf build/sanitize && mkdir -p build/sanitize && cp -r src/fusestep build/sanitize/
	gcc -std=c11 -O1 -g -shared -fPIC -fsanitize=address,undefined -fno-sanitize-recover=all \
	    -DPy_LIMITED_API=0x030A0000 -I"$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
	    src/fusestep/_host/*.c -o build/sanitize/fusestep/_host/_native.abi3.so
	export PYTHONPATH=$(CURDIR)/build/sanitize PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0 \
	    LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" && \
	$(BIN)/python -c 'from fusestep._host import _native; assert "sanitize" in _native.__file__' && \
	$(BIN)/pytest --capture=sys $(ARGS)

# The oldest PyTorch that is supported, and the newest. Each may download several GB.
test-versions: test-torch-oldest test-torch-newest

test-torch-oldest: TORCH = torch==2.11.0
test-torch-newest: TORCH = torch
test-torch-%:
	test -x $(VENVS)/$*/bin/python || $(PYTHON) -m venv $(VENVS)/$*
	$(VENVS)/$*/bin/pip install --quiet --upgrade $(TORCH)
	$(VENVS)/$*/bin/pip install --quiet '.[dev]'
	$(VENVS)/$*/bin/python -c 'import torch; print("torch", torch.__version__)'
	$(VENVS)/$*/bin/pytest $(ARGS)

wheel-check: $(INSTALLED)
	bash .ci/check-wheel $(BIN)/python

clean:
	rm -rf $(VENV) build dist out src/*.egg-info src/fusestep/_host/*.so

$(INSTALLED): pyproject.toml setup.py $(wildcard src/fusestep/_host/*.[ch])
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
