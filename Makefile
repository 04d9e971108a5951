PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# uv solves OpenTelemetry's interlocking pins in seconds, where pip can take minutes.
# pip is the fallback because only it reads a mirror set in pip.conf.
install = $(BIN)/uv pip install --quiet --python $(BIN)/python -e '$(1)' || $(BIN)/pip install --quiet -e '$(1)'

# Tests start hundreds of processes, and without cached bytecode each spends seconds compiling.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slower test-languages test-oldest quick lint bench

demo: $(VENV)/.installed
	@$(BIN)/stormwatch demo $(ARGS)

test: lint
	$(BIN)/pytest -q -rfEs -n 2 --dist worksteal -m "not slow and not slower"
	$(BIN)/pytest -q -rfEs -n 3 --dist worksteal -m slow

test-slower: $(VENV)/.installed-dev
	$(BIN)/pytest -q -rfEs -m slower --ignore tests/languages

test-languages: $(VENV)/.installed-dev
	$(BIN)/pytest -q -rfEs -m slower tests/languages

# The agent's tests, on the oldest OpenTelemetry that it declares. The instrumentor for gen_ai is younger than that.
test-oldest: | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(VENV)/oldest
	echo opentelemetry-instrumentation-genai-openai > $(VENV)/too-new.txt
	$(BIN)/uv pip install --quiet --python $(VENV)/oldest/bin/python --excludes $(VENV)/too-new.txt -e '.[dev]' \
		$$(sed -n 's/.*"\(opentelemetry-sdk\)>=\(.*\)".*/\1==\2/p' packaging/agent/pyproject.toml)
	$(VENV)/oldest/bin/pytest -q -rfE -m "not slower" tests/agent tests/guard tests/link --ignore tests/agent/test_real_sdks.py

quick: lint
	$(BIN)/pytest -q -rfEs -n 2 --dist worksteal -m "not slow and not slower"

bench: $(VENV)/.installed-dev
	for name in processor guard layers proxy startup otlp hub flip overload autopilot; do echo "== $$name"; $(BIN)/python -m benchmarks.$$name || exit; done

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

$(VENV)/.installed: pyproject.toml | $(BIN)/uv
	$(call install,.)
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/uv
	$(call install,.[dev])
	@touch $@ $(VENV)/.installed
