PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

PACKAGES := $(patsubst %/pyproject.toml,%,$(wildcard core/pyproject.toml conformance/pyproject.toml plugins/*/pyproject.toml))
DEMO_PACKAGES := core plugins/backend-cpu plugins/models
PROMPT ?= The best way to learn how a compiler works is

.PHONY: demo test lint bench

demo: $(VENV)/.demo
	@$(BIN)/loomgrad generate --model openai-community/gpt2 --prompt "$(PROMPT)" --max-tokens 40 --temperature 0

test: $(VENV)/.dev
	LOOM_THREADS=2 $(BIN)/pytest -n auto --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(addsuffix /src,$(PACKAGES))
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/pip install -q jax
	$(BIN)/python -m benchmarks

# Set-up reports on stderr, so that the demo's stdout is the generated text alone.
$(BIN)/python:
	@echo "creating $(VENV)" >&2
	@$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: $(addsuffix /pyproject.toml,$(DEMO_PACKAGES)) | $(BIN)/python
	@echo "installing $(DEMO_PACKAGES)" >&2
	@$(BIN)/pip install -q $(addprefix -e ,$(DEMO_PACKAGES)) >&2
	@touch $@

$(VENV)/.dev: requirements-dev.txt $(addsuffix /pyproject.toml,$(PACKAGES)) | $(BIN)/python
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -r requirements-dev.txt $(addprefix -e ,$(PACKAGES))
	@touch $@
