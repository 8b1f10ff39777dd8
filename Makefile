PYTHON ?= python3
BIN := .venv/bin
export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: serve install lint bench soak digits churn test test-real test-packaging test-clients \
	test-conformance test-browser test-cluster test-asgi test-s3 test-deploy

serve: install
	@$(BIN)/shapeserve serve models $(FLAGS)

install: .venv/.core

test: .venv/.dev
	$(BIN)/pytest -q -n 2 --dist loadfile

test-asgi: .venv/.dev
	$(BIN)/pytest -q -n 2 --dist loadfile --no-fast-lane tests/api tests/serving/scheduling/test_scheduling.py

test-real test-packaging test-clients test-conformance test-browser: test-%: .venv/.dev
	$(BIN)/pytest -q -m $*

test-cluster: .venv/.dev .tools/manifests/.made
	scripts/loopback_only.sh $(BIN)/pytest -q -m cluster

test-s3: .venv/.dev
	PATH="$$PATH:$(CURDIR)/.tools/minio/bin" scripts/loopback_only.sh $(BIN)/pytest -q -m s3

test-deploy: export PATH := $(PATH):$(CURDIR)/.tools/deploy/bin
test-deploy: .venv/.dev
	$(BIN)/python -m tests.support.containers
	scripts/loopback_only.sh $(BIN)/pytest -q -m deploy

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python -m benchmarks.throughput $(FLAGS)

soak: .venv/.dev
	$(BIN)/python -m benchmarks.soak $(FLAGS)

digits: .venv/.dev
	$(BIN)/python scripts/train_digits.py

churn: .venv/.dev
	$(BIN)/python scripts/train_churn.py

# Made beforehand, since the tests' namespace reaches no packages.
.tools/manifests/.made: | .venv/.dev
	$(BIN)/uv venv -q --allow-existing --python $(BIN)/python .tools/manifests
	$(BIN)/uv pip install -q --python .tools/manifests kserve==0.21.0 kubernetes==37.0.3
	@touch $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed; try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[all]'
	@$(BIN)/python -m compileall -q app
	@touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[dev]'
	@$(BIN)/python -m compileall -q app
	@touch $@ .venv/.core
