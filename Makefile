PYTHON ?= python3
BIN := .venv/bin
SOURCES := $(sort $(shell find api analyzers cli loaders -type f -not -path '*/__pycache__/*'))
# A strict editable install links each file, so it is redone whenever the list of files changes.
INSTALLED := .venv/.installed-$(firstword $(shell echo $(SOURCES) | cksum))

.PHONY: help install demo test lint format picture generate kernels tables fixtures bench

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-10s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

install: $(INSTALLED) ## Set up .venv with tfdebug and the pinned development tools
	@$(BIN)/python -m compileall -q build/__editable__.tfdebug-*

demo: install ## Inspect a small checkpoint that has a real fault
	@$(BIN)/tfdebug inspect fixtures/demo; test $$? -eq 1

test: install .venv/.test-ready ## Run the tests
	$(BIN)/pytest -n auto

lint: install ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: install ## Apply ruff's fixes and formatting
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

picture: install .venv/.test-ready ## Train the example, and draw the README's picture of its diagnosis
	$(BIN)/python docs/picture.py docs/run.svg

generate: install ## Write what derives from the commands: the Python functions, the rules' page and the schema
	$(BIN)/python scripts/write_functions.py > build/generated && cp build/generated api/_functions.py
	$(BIN)/tfdebug rules --format markdown > build/generated && cp build/generated docs/rules.md
	$(BIN)/tfdebug schema > build/generated && cp build/generated docs/report.schema.json

kernels: install ## Compile the kernels to the files that ship with the package; needed after any edit to them
	$(BIN)/python scripts/write_kernels.py analyzers/compute/jit/compiled
	@$(MAKE) --no-print-directory install

tables: install .venv/.test-ready ## Write what derives from the installed transformers (takes half an hour on two cores)
	$(BIN)/python scripts/write_config_defaults.py > build/generated && cp build/generated analyzers/model/config_defaults.json
	$(BIN)/python scripts/write_transformers_renames.py > build/generated && cp build/generated analyzers/model/transformers_renames.json
	$(BIN)/python scripts/write_module_orders.py > build/generated && cp build/generated analyzers/commands/optimizer/module_orders.json
	$(BIN)/python scripts/architectures/write_table.py > build/generated && cp build/generated analyzers/model/architectures/table.json

fixtures: ## Write fixtures/ again with each format's own library, or only some: ONLY='numpy gguf'
	$(MAKE) -C fixtures/writers $(ONLY)

bench: install .venv/.test-ready .venv-bench/.ready ## Time tfdebug against a torch loop and a plain read (needs 20 GB of disk)
	.venv-bench/bin/python benchmarks/run.py --tfdebug $(BIN)/tfdebug $(ARGS)

.venv/.ready: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt
	@touch $@

.venv/.test-ready: requirements-test.txt .venv/.ready
	$(BIN)/pip install --quiet -r requirements-test.txt
	@touch $@

$(INSTALLED): .venv/.ready pyproject.toml setup.py
	@rm -f .venv/.installed-*
	PYTHONWARNINGS=ignore $(BIN)/pip install --quiet --no-deps --no-build-isolation --config-settings editable_mode=strict -e .
	@touch $@

.venv-bench/.ready: benchmarks/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -r $^
	@touch $@
