PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
EXTRAS := zoo,atari,minatar,pettingzoo,plots,export,dev
CORE_PYTHON ?= python3.15
CORE_TESTS := $(addprefix tests/,algorithm collection compatibility learners replay serialization test_config.py test_quantiles.py)
ZOO_ARGS := --algo dueling_dqn --env CartPole-v1 -f logs --device cpu --num-threads 1

.PHONY: demo test test-core test-oldest lint docs box2d gpu

# Train an agent on CartPole with the stock rl-zoo3 commands, then print its score.
demo: .venv/installed
	$(BIN)/python -m rl_zoo3.train $(ZOO_ARGS) --seed 0 --log-interval 50
	$(BIN)/python -m rl_zoo3.enjoy $(ZOO_ARGS) --no-render --n-timesteps 5000

test: .venv/installed
	$(BIN)/python -m pytest --numprocesses 2

# The core's tests on the latest Python, for which some extras have no build yet.
test-core: .venv-core/installed
	.venv-core/bin/python -m pytest --numprocesses 2 $(CORE_TESTS)

# All tests on the oldest versions that pyproject.toml declares.
test-oldest: .venv-oldest/installed
	.venv-oldest/bin/python -m pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Build the manual into site/. A broken link, anchor or API name fails it.
docs: .venv/installed
	PATH="$(CURDIR)/$(BIN):$$PATH" mkdocs build --strict

# For LunarLander. Box2D has no wheel, so this needs a C++ compiler, and pip's isolation would hide swig from the build.
box2d: .venv/installed
	$(BIN)/python -m pip install -c constraints.txt swig setuptools
	PATH="$(CURDIR)/$(BIN):$$PATH" python -m pip install -c constraints.txt --no-build-isolation "gymnasium[box2d]"

# Tests, everyday calls, throughput and Pong on a CUDA device, in under nine minutes. Appends to benchmarks/data/gpu.jsonl.
gpu: .venv/installed
	$(BIN)/python -m benchmarks.atari.gpu

# The start-up hook is copied even by an editable install, so a change to it installs again.
.venv/installed: pyproject.toml constraints.txt $(wildcard startup/*.py startup/*.pth)
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -c constraints.txt -e ".[$(EXTRAS),docs]"
	touch $@

.venv-oldest/installed: pyproject.toml constraints-oldest.txt $(wildcard startup/*.py startup/*.pth)
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install -c constraints-oldest.txt -e ".[$(EXTRAS)]"
	touch $@

.venv-core/installed: pyproject.toml constraints.txt $(wildcard startup/*.py startup/*.pth)
	$(CORE_PYTHON) -m venv .venv-core
	.venv-core/bin/python -m pip install -c constraints.txt -e . pytest pytest-xdist hypothesis tensorboard tqdm rich
	touch $@
