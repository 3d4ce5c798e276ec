"""Fixtures for pytest, which finds this module by its entry point."""

import asyncio
import contextlib
from collections.abc import Collection, Iterator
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


_MOST_SEEDS = pytest.StashKey[dict[str, int]]()
"""For each test function, how many seeds it was generated with."""


def _settings(*marks: Any) -> tuple[int, int, dict[str, Any]]:
    """The ranks, the seeds and the other settings. Later marks override earlier ones."""
    merged: dict[str, Any] = {}
    for mark in marks:
        if len(mark.args) > 2:
            raise TypeError("the ringcomm mark takes only ranks and seeds by position")
        merged |= dict(zip(("ranks", "seeds"), mark.args, strict=False)) | mark.kwargs
    ranks, seeds = merged.pop("ranks", 2), merged.pop("seeds", 1)
    if seeds < 1:
        raise ValueError(f"seeds must be at least 1, not {seeds}")
    return ranks, seeds, merged


def _marked(node: Any) -> tuple[int, int, dict[str, Any]]:
    """The settings of the test's closest mark, overridden by those of its `pytest.param`s."""
    given = node.callspec.marks if hasattr(node, "callspec") else []
    own = [mark for mark in given if mark.name == "ringcomm"]
    outer = [mark for mark in node.iter_markers("ringcomm") if not any(mark is m for m in own)]
    return _settings(*outer[:1], *own)


def _parameter_marks(node: Any) -> Iterator[Any]:
    for parametrize in node.iter_markers("parametrize"):
        cases = parametrize.args[1] if parametrize.args[1:] else parametrize.kwargs["argvalues"]
        for case in cases if isinstance(cases, Collection) else ():  # an iterator can be read once
            if isinstance(case, type(pytest.param())):
                yield from (mark for mark in case.marks if mark.name == "ringcomm")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Give every case the most seeds that any asks for. Collection then drops the surplus."""
    if "ringcomm_simulation" in metafunc.fixturenames:
        node, chosen = metafunc.definition, metafunc.config.getoption("ringcomm_seed")
        most = max([_marked(node)[1], *(_settings(mark)[1] for mark in _parameter_marks(node))])
        metafunc.config.stash.setdefault(_MOST_SEEDS, {})[node.nodeid] = most
        seeds = range(most) if chosen is None else [chosen]
        metafunc.parametrize("ringcomm_simulation", seeds, indirect=True, ids="seed{}".format)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[Any]) -> None:
    def is_wanted(item: Any) -> bool:
        if not hasattr(item, "callspec") or "ringcomm_simulation" not in item.callspec.params:
            return True
        seeds = _marked(item)[1]
        if seeds > config.stash[_MOST_SEEDS][f"{item.parent.nodeid}::{item.originalname}"]:
            raise pytest.UsageError(
                f"{item.nodeid}: seeds={seeds} is read only from the test's own mark, or from a"
                " pytest.param in a list given to pytest.mark.parametrize"
            )
        return bool(item.callspec.params["ringcomm_simulation"] < seeds)

    if config.getoption("ringcomm_seed") is None:
        items[:] = filter(is_wanted, items)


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
