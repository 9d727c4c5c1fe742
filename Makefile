PYTHON ?= python3
VENVS := .venvs

.PHONY: demo test lint bench chaos test-process test-ray test-tflite-runtime test-install
.PRECIOUS: $(VENVS)/%/ready

# One virtual environment for each set of extras.
$(VENVS)/%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable '.[$(subst +,$(comma),$*)]'
	touch $@
comma := ,

demo: $(VENVS)/demo/ready
	$(<D)/bin/python examples/semantic_search.py

test: $(VENVS)/dev/ready
	$(<D)/bin/pytest $(ARGS)

lint: $(VENVS)/dev/ready
	$(<D)/bin/ruff check .
	$(<D)/bin/ruff format --check .
	$(<D)/bin/mypy
	$(<D)/bin/lint-imports --no-cache

bench: $(VENVS)/bench/ready
	$(<D)/bin/python -m benchmarks $(ARGS)
	$(<D)/bin/python -m benchmarks.report

chaos: $(VENVS)/dev/ready
	$(<D)/bin/python -m benchmarks.chaos $(ARGS)

# The tests that suit any kind of worker, on the other two kinds.
test-process: $(VENVS)/dev/ready
	$(<D)/bin/pytest --worker process $(ARGS)

test-ray: $(VENVS)/dev/ready
	$(<D)/bin/python -m tests.isolated pytest --worker ray -W ignore $(ARGS)

# tflite-runtime has wheels only up to Python 3.11.
test-tflite-runtime: $(VENVS)/tflite+test/ready
	$(<D)/bin/pytest --only-runtime tflite $(ARGS)

test-install: $(VENVS)/dev/ready
	.ci/check-install $(<D)/bin/python
