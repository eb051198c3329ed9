# Every target uses the release profile and the whole workspace, so dependencies are compiled once.

TARGET_DIR := $(abspath $(or $(CARGO_TARGET_DIR),target))
CACHE := $(or $(ALBIREO_CACHE),$(HOME)/.cache/albireo)
DATA ?= data
# Debian starts its PostgreSQL, which the tests install, on 5432.
PORT ?= 5433
ALBIREO := $(TARGET_DIR)/release/albireo
PYTHON := $(CACHE)/python/bin/python

# Only our own crates follow these: they build quickly and keep their assertions.
CHECKED := CARGO_PROFILE_RELEASE_OPT_LEVEL=1 CARGO_PROFILE_RELEASE_INCREMENTAL=true \
	CARGO_PROFILE_RELEASE_DEBUG_ASSERTIONS=true CARGO_PROFILE_RELEASE_OVERFLOW_CHECKS=true
CARGO_TEST := $(CHECKED) cargo test --release --workspace --locked

BENCHES := $(addprefix bench-,pgbench tpch replication failover growth idle)

.PHONY: build run cluster test lint conformance $(BENCHES) build-tools test-tools

build: build-tools
	cargo build --release --workspace --locked

run: build
	@scripts/install-debian-packages postgresql-client
	$(ALBIREO) start --data $(DATA) --listen 127.0.0.1:$(PORT)

# Three nodes, on PORT and the two ports after it.
cluster: build
	@scripts/install-debian-packages postgresql-client
	@scripts/local-cluster $(ALBIREO) $(DATA)-cluster $(PORT)

# `make test ONLY=name` runs the tests whose names contain `name`.
test: test-tools
	$(CARGO_TEST) $(ONLY)

lint: build-tools $(PYTHON)
	cargo fmt --all --check
	$(CHECKED) cargo clippy --release --workspace --locked --all-targets -- -D warnings
	$(PYTHON) -m ruff check benches
	$(PYTHON) -m ruff format --check benches
	$(PYTHON) -m mypy --strict --cache-dir $(CACHE)/mypy benches

# The slow suites. SUITES names a folder of outside ones; see docs/testing.md.
conformance: test-tools $(PYTHON)
	CARGO_TEST="env $(CARGO_TEST)" ALBIREO_BIN=$(ALBIREO) PYTHON=$(PYTHON) scripts/conformance $(SUITES)

$(BENCHES): bench-%: build $(PYTHON)
	ALBIREO_BIN=$(ALBIREO) $(PYTHON) benches/$*.py $(ARGS)

build-tools:
	@scripts/install-debian-packages build-essential libclang-dev

test-tools: build-tools
	@scripts/install-debian-packages postgresql postgresql-client

$(PYTHON): benches/requirements.txt
	@scripts/install-debian-packages python3-venv
	python3 -m venv --clear --copies $(CACHE)/python
	$(PYTHON) -m pip install --quiet --requirement $< || { rm -f $@; exit 1; }
	touch $@
