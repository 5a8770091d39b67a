PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

OLDEST ?= .venv-oldest
CONDA ?= micromamba
BUNDLE := dist/bundle

.PHONY: demo test quick lint compat wheel-test bundle bench

demo: $(VENV)/.installed
	$(BIN)/harness run quickstart

test: lint $(BIN)/minio
	$(BIN)/pytest -n 2

quick: $(VENV)/.installed
	$(BIN)/pytest -n 2 -m "quick or not ranks"

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

compat: $(OLDEST)/.installed
	$(OLDEST)/bin/pytest -n 2 -m compat
	set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; \
	$(OLDEST)/bin/harness run minimal output_dir="$$scratch"

# The base install alone, from the built wheel, run from another folder.
wheel-test: $(VENV)/.installed
	set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; \
	$(BIN)/python -m build --wheel --no-isolation --outdir "$$scratch" .; \
	$(PYTHON) -m venv "$$scratch/venv"; \
	"$$scratch/venv/bin/pip" install --quiet --no-compile --constraint constraints.txt "$$scratch"/*.whl; \
	cd "$$scratch" && venv/bin/harness run minimal

# Our wheel, the wheels that a usual GPU image lacks, and the tests. See docs/gpu.md.
bundle: $(VENV)/.installed
	rm -rf $(BUNDLE)
	$(BIN)/python -m build --wheel --no-isolation --outdir $(BUNDLE) .
	$(BIN)/pip download --quiet --no-deps --only-binary :all: --python-version 3.12 --implementation cp \
		--platform manylinux_2_28_x86_64 --platform manylinux_2_17_x86_64 --platform manylinux2014_x86_64 \
		--constraint constraints.txt --requirement tests/gpu/bundle.txt --dest $(BUNDLE)
	tar --create --exclude __pycache__ pyproject.toml tests | tar --extract --directory $(BUNDLE)
	du --summarize --block-size=1M --apparent-size $(BUNDLE) | awk '{ print $$1, "MiB in", $$2; exit $$1 >= 60 }'

bench: $(VENV)/.installed
	set -e; for file in tests/benchmarks/bench_*.py; do \
		$(BIN)/python -m tests.benchmarks.$$(basename $$file .py) $(if $(DEVICE),--device $(DEVICE)); \
	done

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[video,dev]'
	touch $@

# A real S3 server, which the mirror's tests start on the loopback.
$(BIN)/minio: | $(VENV)/.installed
	$(CONDA) create --quiet --yes --prefix $(abspath $(VENV))/minio --override-channels --channel conda-forge minio-server
	ln -sf ../minio/bin/minio $@

# conda-forge's Python and torch, and every other dependency at the floor that pyproject.toml declares.
$(OLDEST)/.installed: pyproject.toml
	rm -rf $(OLDEST)
	$(CONDA) create --quiet --yes --prefix $(abspath $(OLDEST)) --override-channels --channel conda-forge \
		python=3.11 pytorch-cpu=2.8.0 numpy=1.26.0 pip
	sed -nE '/^dev = /q; /"torch>=/d; s/^ +"([a-z.-]+)>=([0-9.]+).*/\1==\2/p' pyproject.toml > $(OLDEST)/floors.txt
	$(OLDEST)/bin/pip install --quiet --constraint $(OLDEST)/floors.txt --editable '.[video,dev]'
	touch $@
