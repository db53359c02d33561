PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: test demo bench wheel-check clean

test: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest $(ARGS)

demo: $(INSTALLED)
	$(BIN)/python examples/train_gpt.py $(ARGS)

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ARGS)

wheel-check: $(INSTALLED)
	bash .ci/check-wheel $(BIN)/python

clean:
	rm -rf $(VENV) build dist out src/*.egg-info src/fusestep/_host/*.so

$(INSTALLED): pyproject.toml setup.py $(wildcard src/fusestep/_host/*.[ch])
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
