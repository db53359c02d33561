PYTHON ?= python3
VENV ?= .venv
VENVS ?= build/venvs
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: test demo bench soak sanitize test-versions wheel-check clean

test: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest $(ARGS)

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
