PYTHON ?= python3
# `make test PYTHON=python3.14` gets an environment of its own, since .venv may hold another Python.
VENV := .venv$(if $(filter command line,$(origin PYTHON)),-$(notdir $(PYTHON)))
# --system-site-packages here reuses a torch that PYTHON already has, such as conda's.
VENV_FLAGS ?=
BIN := $(VENV)/bin
OLDEST_PYTHON := python$(shell sed -n 's/^requires-python = ">=\(.*\)"/\1/p' pyproject.toml)
DEV_REQUIREMENTS := requirements-dev.txt
TEST_REQUIREMENTS := requirements-test.txt
SOURCES := $(sort $(shell find api analyzers cli loaders -type f -not -path '*/__pycache__/*'))
# A strict editable install links each file, so it is redone whenever the list of files changes.
INSTALLED := $(VENV)/.installed-$(firstword $(shell echo $(SOURCES) | cksum))

.PHONY: help install demo test test-oldest lint format picture generate kernels tables fixtures bench validate

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-12s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

install: $(INSTALLED) ## Set up .venv with tfdebug and the pinned development tools
	@$(BIN)/python -m compileall -q build/__editable__.tfdebug-*

demo: install ## Inspect a small checkpoint that has a real fault
	@$(BIN)/tfdebug inspect fixtures/demo; test $$? -eq 1

test: install $(VENV)/.test-ready ## Run the tests; PYTHON=python3.14 picks another Python, and ARGS go to pytest
	$(BIN)/pytest -n auto $(ARGS)

test-oldest: .venv-oldest/requirements.txt ## Run them on the oldest Python, with the lowest version of each dependency
	@$(MAKE) --no-print-directory test PYTHON=$(OLDEST_PYTHON) VENV=$(<D) DEV_REQUIREMENTS=$< TEST_REQUIREMENTS=$<

lint: install ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: install ## Apply ruff's fixes and formatting
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

picture: install $(VENV)/.test-ready ## Train the example, and draw the README's picture of its diagnosis
	$(BIN)/python docs/picture.py docs/run.svg

generate: install ## Write what derives from the commands: the Python functions, the rules' page and the schema
	$(BIN)/python scripts/write_functions.py > build/generated && cp build/generated api/_functions.py
	$(BIN)/tfdebug rules --format markdown > build/generated && cp build/generated docs/rules.md
	$(BIN)/tfdebug schema > build/generated && cp build/generated docs/report.schema.json

kernels: install ## Compile the kernels to the files that ship with the package; needed after any edit to them
	$(BIN)/python scripts/write_kernels.py analyzers/compute/jit/compiled
	@$(MAKE) --no-print-directory install

tables: install $(VENV)/.test-ready ## Write what derives from the installed transformers (takes half an hour on two cores)
	$(BIN)/python scripts/write_config_defaults.py > build/generated && cp build/generated analyzers/model/config_defaults.json
	$(BIN)/python scripts/write_transformers_renames.py > build/generated && cp build/generated analyzers/model/transformers_renames.json
	$(BIN)/python scripts/write_module_orders.py > build/generated && cp build/generated analyzers/commands/optimizer/module_orders.json
	$(BIN)/python scripts/architectures/write_table.py > build/generated && cp build/generated analyzers/model/architectures/table.json

fixtures: ## Write fixtures/ again with each format's own library, or only some: ONLY='numpy gguf'
	$(MAKE) -C fixtures/writers $(ONLY)

bench: install $(VENV)/.test-ready .venv-bench/.ready ## Time tfdebug against a torch loop and a plain read (needs 20 GB of disk)
	.venv-bench/bin/python benchmarks/run.py --tfdebug $(BIN)/tfdebug $(ARGS)

validate: install $(VENV)/.test-ready ## Count false alarms and missed faults, as docs/validation.md states them (downloads 18 GB)
	@$(BIN)/python -m validation $(ARGS)

$(VENV)/.ready: $(DEV_REQUIREMENTS)
	$(PYTHON) -m venv $(VENV_FLAGS) $(VENV)
	$(BIN)/pip install --quiet -r $<
	@touch $@

$(VENV)/.test-ready: $(TEST_REQUIREMENTS) $(VENV)/.ready
	$(BIN)/pip install --quiet -r $<
	@touch $@

$(INSTALLED): $(VENV)/.ready pyproject.toml setup.py
	@rm -f $(VENV)/.installed-*
	PYTHONWARNINGS=ignore $(BIN)/pip install --quiet --no-deps --no-build-isolation --config-settings editable_mode=strict -e .
	@touch $@

.venv-oldest/requirements.txt: scripts/oldest_requirements.py pyproject.toml $(wildcard requirements-*.txt)
	$(OLDEST_PYTHON) -m venv $(VENV_FLAGS) $(@D)
	$(@D)/bin/pip install --quiet uv==0.14.0
	$(@D)/bin/python $< > $@.draft && mv $@.draft $@

.venv-bench/.ready: benchmarks/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -r $^
	@touch $@
