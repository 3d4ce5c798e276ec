"""The state tables, and that the manual shows them as they are."""

import itertools
from pathlib import Path

import pytest

from ringcomm import DistributedError
from ringcomm.engine import Fault, connection
from ringcomm.engine.context import TRANSITIONS, ContextState
from ringcomm.testing import local_groups
from ringcomm.transport import frames

DOCS = Path(__file__).parents[2] / "docs"
MANUAL = (DOCS / "architecture.md").read_text() + (DOCS / "protocol.md").read_text()


def reachable(successors, start):
    found, stack = set(), [start]
    while stack:
        if (state := stack.pop()) not in found:
            found.add(state)
            stack += successors(state)
    return found


def test_a_peer_that_is_gone_or_suspected_never_gets_a_link_again():
    state = connection.ConnectionState

    def successors(each):
        return connection.TRANSITIONS[each].values()

    assert reachable(successors, state.IDLE) == set(state)
    for start in state.SUSPECTED, state.LEFT, state.LOST, state.CLOSED:
        assert not reachable(successors, start) & {state.OPEN, state.DRAINING, state.DIALLING}


def test_a_communicator_can_reach_every_state_and_leaves_no_final_one():
    assert reachable(TRANSITIONS.get, ContextState.UNOPENED) == set(ContextState)
    assert not TRANSITIONS[ContextState.FAILED] | TRANSITIONS[ContextState.CLOSED]


EVENTS = [
    lambda comm, text: comm.fail(Fault("timeout", (1,), text)),
    lambda comm, text: comm.revoke(Fault("aborted", (1,), text)),
    lambda comm, text: comm.lose(Fault("lost", (1,), text)),
    lambda comm, text: comm.lose(Fault("lost", (0,), text)),
]


async def test_a_communicator_keeps_its_first_fault():
    async with local_groups(2) as (group, _):
        for number, events in enumerate(itertools.product(EVENTS, repeat=2)):
            subgroup = group._derive([0, 1], str(number))
            for event, text in zip(events, ["the first", "the second"], strict=True):
                subgroup._comm.execute(event, subgroup._comm, text)
            for call in subgroup.barrier(), subgroup.recv(1):
                with pytest.raises(DistributedError, match="the first"):
                    await call


@pytest.mark.parametrize(
    "names", [connection.ConnectionState, connection.ConnectionEvent, ContextState]
)
def test_the_manual_has_every_state_and_event(names):
    assert [each.name for each in names if f"`{each.name}`" not in MANUAL] == []


def test_the_manual_has_every_kind_of_frame():
    kinds = [name for name, value in vars(frames).items() if type(value) is int]
    assert len(kinds) > 10
    assert [name for name in kinds if f"`{name}`" not in MANUAL] == []
