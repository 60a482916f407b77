PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
SOURCES := hook core agent_image analysis_image tasks dags client
# The tiers' own packages are compiled as they are imported, since most of their files never are.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo lint test lock schema

install: .venv/.installed

# pip brings torch, because it honours a local wheel or index for the CPU build; uv, much faster, the rest.
.venv/.installed: pyproject.toml uv.lock
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Groupshot needs Python 3.11+: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@sh scripts/install-torch.sh $(BIN)/python '$(TORCH)'
	@echo "Downloading uv, and with it Airflow and the other libraries in uv.lock."
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	$(BIN)/uv sync --quiet --frozen --inexact --all-extras --compile-bytecode --python $(BIN)/python
	$(BIN)/python -m compileall -q $(SOURCES)
	touch $@

demo: install
	$(BIN)/groupshot demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: install
	$(BIN)/pytest -n 2 --dist loadgroup

lock: install
	$(BIN)/uv lock

schema: install
	$(BIN)/python -c 'import json, groupshot_core.formats.manifest as m; print(json.dumps(m.manifest_schema(), indent=1))' \
		> docs/manifest.schema.json

# $(call conda-forge,NAME,PACKAGES) installs the packages in .tools/NAME.
define conda-forge
@command -v micromamba >/dev/null || { echo "This tier installs from conda-forge: install micromamba." >&2; exit 1; }
micromamba create --quiet --yes --prefix '$(CURDIR)/.tools/$(1)' --channel conda-forge $(2)
endef

# One file for each tier that needs a server or a browser.
include $(wildcard tests/tiers/*.mk)
