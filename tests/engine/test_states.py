"""The state tables, and that the manual shows them as they are."""

from pathlib import Path

import pytest

from ringcomm.engine import connection, group
from ringcomm.transport import frames

MANUAL = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()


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


def test_a_communicator_keeps_its_first_fault():
    assert reachable(group.TRANSITIONS.get, group.GroupState.UNOPENED) == set(group.GroupState)
    assert (
        not group.TRANSITIONS[group.GroupState.FAILED] | group.TRANSITIONS[group.GroupState.CLOSED]
    )


@pytest.mark.parametrize(
    "names", [connection.ConnectionState, connection.ConnectionEvent, group.GroupState]
)
def test_the_manual_has_every_state_and_event(names):
    assert [each.name for each in names if f"`{each.name}`" not in MANUAL] == []


def test_the_manual_has_every_kind_of_frame():
    kinds = [name for name, value in vars(frames).items() if type(value) is int]
    assert len(kinds) > 10
    assert [name for name in kinds if f"`{name}`" not in MANUAL] == []
