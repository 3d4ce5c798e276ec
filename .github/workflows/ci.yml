name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  # The tests and examples that need no torch, uvloop, /proc, namespaces or POSIX signals.
  PORTABLE: >-
    tests/portability tests/testing tests/tracing tests/algorithms tests/parallel
    tests/test_store.py tests/config/test_config.py tests/test_world.py
    tests/test_docs.py::test_hello tests/test_docs.py::test_scheduler tests/test_docs.py::test_blocking
    tests/test_examples.py::test_tensor_and_data_parallelism_learn_as_one_rank_does
    tests/launch/test_schedulers.py::test_weight_sync tests/test_docs.py::test_farm
    tests/test_docs.py::test_heat_draws_on_three_ranks_what_it_does_on_one
    tests/bench/test_programs.py::test_the_example_trains_through_a_kill_and_a_rejoin_to_the_same_weights

jobs:
  portable:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
        python: ["3.11", "3.12", "3.13", "3.14", "3.14t"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install -e . psutil pytest "pytest-asyncio>=1.4" pytest-timeout prometheus-client
      - run: python -m pytest ${{ env.PORTABLE }}

  everything:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
      - run: python -m pip install -e ".[dev]"
      - run: ruff check && ruff format --check
      - run: mypy && lint-imports
      - run: python -m pytest
