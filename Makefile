# Each target first builds what it needs in .venv. PYTHON must be 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet
PYTEST := -m pytest -q -n auto --maxprocesses 8 --dist worksteal

# The lower bounds of pyproject.toml, and the Pythons that they and the newest JAX allow.
OLDEST := jax==0.7.2 optax==0.2.6 equinox==0.13.0
# JAX 0.7.2 allows 3.14 too, but the Flax that goes with it cannot be imported there.
VERSIONS := oldest-3.11 oldest-3.13 newest-3.12 newest-3.15

.PHONY: demo test lint docs bench bench-rescue bench-more test-loggers test-libraries \
	test-install versions

demo: $(VENV)/has-demo
	@$(BIN)/python examples/demo.py

test: $(VENV)/has-test
	$(BIN)/python $(PYTEST)

lint: $(VENV)/has-test $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/has-docs
	$(BIN)/mkdocs build --strict

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.speed

bench-rescue: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.rescue

bench-more: $(VENV)/has-test
	for name in sharding element_stats nan_speed nan_tools nan_observe report_page; do \
		$(BIN)/python -m benchmarks.$$name || exit; done

test-loggers: $(VENV)/has-loggers
	$(BIN)/python -m pytest -q tests/loggers

test-libraries: $(VENV)/has-libraries
	$(BIN)/python -m pytest -q tests/libraries

# The wheel, the sdist and the last commit's git URL each run an example outside the checkout.
test-install: $(VENV)/has-uv
	rm -rf dist && $(BIN)/uv build --quiet
	for source in "$(CURDIR)"/dist/*.whl "$(CURDIR)"/dist/*.tar.gz "git+file://$(CURDIR)"; do \
		dir=$$(mktemp -d) && cp examples/track_norms.py $$dir && \
		$(BIN)/uv venv --quiet --python $(BIN)/python $$dir/env && \
		$(BIN)/uv pip install --quiet --python $$dir/env "$$source" && \
		(cd $$dir && env/bin/python track_norms.py && env/bin/optax-gradguard --version) && \
		rm -rf $$dir || exit; done

versions: $(addprefix version-,$(VERSIONS))

version-%: $(VENV)/has-uv
	$(BIN)/uv venv --quiet --clear --python $(lastword $(subst -, ,$*)) $(VENV)-$*
	$(BIN)/uv pip install --quiet --upgrade --python $(VENV)-$* -e '.[all]' --group test \
		$(if $(findstring oldest,$*),$(OLDEST))
	$(VENV)-$*/bin/python $(PYTEST)

$(VENV)/has-pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --upgrade 'pip>=25.1'
	@touch $@

$(VENV)/has-uv: $(VENV)/has-pip
	$(INSTALL) uv
	@touch $@

$(VENV)/has-demo: pyproject.toml $(VENV)/has-pip
	$(INSTALL) -e '.[plots]'
	@touch $@

$(VENV)/has-%: pyproject.toml $(VENV)/has-pip
	$(INSTALL) -e '.[all]' --group $*
	@touch $@
