PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

PACKAGES := core conformance $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))
DEMO_PACKAGES := core plugins/backend-cpu plugins/models
PROMPT ?= The best way to learn how a compiler works is

# Most of what is installed is never imported, and one setuptools can build every package.
INSTALL := $(BIN)/pip install -q --no-compile
EDITABLE = $(INSTALL) --no-build-isolation $(addprefix -e ./,$(1))
# The tests start hundreds of interpreters, which would each compile NumPy and loomgrad again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-extended lint docs wheels pin bench

demo: $(VENV)/.demo
	@$(BIN)/loomgrad generate --model openai-community/gpt2 --prompt "$(PROMPT)" --max-tokens 40 --temperature 0

# The workers fill the cores, so the threads of the oracles would only spin against each other.
PYTEST = LOOM_THREADS=2 OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --dist worksteal

test: $(VENV)/.dev
	$(PYTEST) -m "not extended"

test-extended: $(VENV)/.dev
	$(PYTEST) -m extended

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(addsuffix /src,$(PACKAGES)) tools
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict
	$(BIN)/python tools/run_docs.py

wheels: $(VENV)/.dev
	$(BIN)/python tools/check_packages.py

pin: $(VENV)/.dev
	$(BIN)/python tools/target_table.py
	$(BIN)/python tools/public_surface.py --write $(if $(FORCE),--force)

bench: $(VENV)/.dev
	$(INSTALL) jax
	$(BIN)/python -m benchmarks

# Set-up reports on stderr, so that the demo's stdout is the generated text alone.
$(VENV)/.made:
	@echo "creating $(VENV)" >&2
	@$(PYTHON) -m venv $(VENV)
	@$(INSTALL) "setuptools>=77" >&2
	@touch $@

$(VENV)/.demo: $(addsuffix /pyproject.toml,$(DEMO_PACKAGES)) | $(VENV)/.made
	@echo "installing $(DEMO_PACKAGES)" >&2
	@$(call EDITABLE,$(DEMO_PACKAGES)) >&2
	@touch $@

$(VENV)/.dev: requirements-dev.txt $(addsuffix /pyproject.toml,$(PACKAGES)) | $(VENV)/.made
	$(INSTALL) torch==2.13.0
	$(call EDITABLE,$(PACKAGES)) -r requirements-dev.txt
	@touch $@
