"""Fixtures for pytest, which finds this module by its entry point."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

from ringcomm import testing

if TYPE_CHECKING:
    from ringcomm.group import ProcessGroup


def pytest_addoption(parser: pytest.Parser) -> None:
    text = "run each test that takes ringcomm_simulation with this seed alone"
    parser.addoption("--ringcomm-seed", type=int, metavar="SEED", help=text)


def pytest_configure(config: pytest.Config) -> None:
    text = "ringcomm(ranks=2, seeds=1, **settings): what the ringcomm fixtures are made with"
    config.addinivalue_line("markers", text)


def _settings(ranks: int = 2, seeds: int = 1, **rest: Any) -> tuple[int, int, dict[str, Any]]:
    if seeds < 1:
        raise ValueError(f"seeds must be at least 1, not {seeds}")
    return ranks, seeds, rest


def _marked(node: Any) -> tuple[int, int, dict[str, Any]]:
    mark = node.get_closest_marker("ringcomm")
    return _settings(*mark.args, **mark.kwargs) if mark else _settings()


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "ringcomm_simulation" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("ringcomm_seed")
        seeds = range(_marked(metafunc.definition)[1]) if chosen is None else [chosen]
        metafunc.parametrize("ringcomm_simulation", seeds, indirect=True, ids="seed{}".format)


@pytest.fixture
def ringcomm_simulation(request: pytest.FixtureRequest) -> "testing.Simulation":
    """A `Simulation` to script and run. The test is repeated for each seed."""
    ranks, _, settings = _marked(request.node)
    return testing.Simulation(ranks, seed=request.param, **settings)


@pytest.fixture
def ringcomm_groups(request: pytest.FixtureRequest) -> "Iterator[list[ProcessGroup]]":
    """Connected groups, by rank, over real sockets. They work on whichever loop the test runs."""
    ranks, _, settings = _marked(request.node)
    stack = contextlib.AsyncExitStack()
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        yield runner.run(stack.enter_async_context(testing.local_groups(ranks, **settings)))
        runner.run(stack.aclose())
