PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile
CONDA := $(shell command -v micromamba || command -v mamba || command -v conda || true)
# Named by a program, so that a directory from before the last change to the recipe is rebuilt.
TOOLS := .tools/bin/python3.13

.PHONY: run test test-slow test-faults test-server test-ui test-install test-pretrained test-cuda coverage stub \
	bench up down upgrade-postgres

run: .venv/installed
	$(BIN)/digitlab pipeline --data sample --effort quick
	@echo
	@echo "To compare the runs in MLflow's UI: $(BIN)/digitlab ui"

test: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(PYTEST)

test-slow: .venv/installed-dev
	$(PYTEST) -m slow

test-faults: .venv/installed-dev
	$(PYTEST) -m faults

test-server: .venv/installed-dev $(TOOLS)
	$(BIN)/pytest -m server

test-ui: .venv/installed-dev $(TOOLS)
	$(BIN)/pytest -m ui

test-install: .venv/installed-dev $(TOOLS)
	$(BIN)/pytest -m install

test-pretrained: .venv/installed-dev
	$(BIN)/pytest -m pretrained

coverage: .venv/installed-dev
	$(PYTEST) --cov

stub: .venv/installed-dev
	$(BIN)/python scripts/write_stub.py

bench: .venv/installed
	$(if $(DATA),,$(error DATA must be a directory that holds MNIST: make bench DATA=DIRECTORY))
	$(BIN)/python -m benchmarks --data "$(DATA)" $(ARGS)

# These use the machine's own Python: a GPU machine may have torch but none of the tracking stack.
test-cuda up: PYTHON = python3

test-cuda:
	$(PYTHON) -m pytest tests/training
	$(if $(DATA),PYTHONPATH=src $(PYTHON) -m benchmarks.training --data "$(DATA)" $(ARGS))

up:
	$(PYTHON) deploy/make_env.py
	docker compose up --detach --build --wait

down:
	docker compose down

upgrade-postgres:
	docker compose stop mlflow postgres
	docker compose up --detach --wait postgres-previous
	docker compose run --rm --no-deps postgres upgrade; status=$$?; \
		docker compose rm --stop --force postgres-previous; exit $$status

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) '.[dev]'
	touch $@

$(TOOLS):
	$(if $(CONDA),,$(error this target needs micromamba, mamba or conda to fetch PostgreSQL, Compose, SeaweedFS and Kaggle's Python))
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/.tools --override-channels --channel conda-forge \
		postgresql docker-compose seaweedfs python=3.13
