PYTHON ?= python3
BIN := .venv/bin

# EXTRAS=cuda, cuda12 or tpu adds that device's JAX.
INSTALLED := .venv/installed$(if $(EXTRAS),-$(EXTRAS))

# Most of the tests' time is compilation. It is made quick, and all three targets share its results.
PYTEST := QUICK_COMPILE=1 JAX_COMPILATION_CACHE_DIR="$(CURDIR)/build/compiled" \
	JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0 $(BIN)/python -m pytest -n 2

.PHONY: demo test slow examples validate lint bench bench-short

demo: $(INSTALLED)
	$(BIN)/angd-jax reproduce demo --out out

test: $(INSTALLED) .venv/installed-dev
	$(PYTEST) --dist loadfile -m "not examples and not slow and not validation"

slow: $(INSTALLED) .venv/installed-dev
	$(PYTEST) --dist loadfile -m "slow and not validation"

examples: $(INSTALLED) .venv/installed-dev
	$(PYTEST) -m "examples and not validation"

# Long runs gain more from XLA's full optimisation than they lose in compiling.
validate: $(INSTALLED) .venv/installed-dev
	$(BIN)/python -m pytest -n 2 -m validation

lint: $(INSTALLED) .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

# Forcing OpenBLAS onto another processor's kernels would slow the baselines.
BENCH := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks

bench: $(INSTALLED) .venv/installed-dev
	$(BENCH) $(SUITES)

bench-short: $(INSTALLED) .venv/installed-dev
	$(BENCH) --short $(SUITES)

# An environment whose installation never finished may hold another interpreter, which venv would keep.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv $(if $(wildcard $@),,--clear) .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-%: .venv/installed
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
