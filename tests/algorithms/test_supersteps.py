"""The algorithms of the slots executor, through the symbolic checker."""

import pytest

from ringcomm.algorithms.registry import ALGORITHMS, Order
from ringcomm.algorithms.selection import MOST_RANKS_IN_SLOTS
from ringcomm.algorithms.steps import Buffer, Span, Team
from ringcomm.algorithms.supersteps import Get, Operand, Superstep, chunks, supersteps
from tests.algorithms.checker import PlanError, check_supersteps

FIXED = sorted(set(ALGORITHMS) - {"scatter", "all_to_all"})
INPUT, OUTPUT = Span(Buffer.INPUT), Span(Buffer.OUTPUT)


@pytest.mark.parametrize(
    ("collective", "two_shot"), [*((each, False) for each in FIXED), ("all_reduce", True)]
)
def test_each_is_right_and_a_left_fold(collective, two_shot):
    for size in range(2, MOST_RANKS_IN_SLOTS + 1):
        for root in range(size) if collective in ("reduce", "broadcast", "gather") else [0]:
            programs = [supersteps(collective, size, rank, root, two_shot) for rank in range(size)]
            count, team = chunks(collective, size, two_shot), Team((0,) * size, root)
            assert check_supersteps(collective, team, programs, count) is Order.LEFT_FOLD


def one_shot(sources, puts=(INPUT,)):
    return [[Superstep(puts, [Get(OUTPUT, sources(rank))])] for rank in range(3)]


def from_slots(_):
    return [Operand(rank, INPUT) for rank in range(3)]


def own_in_place(me):
    return [Operand(None if rank == me else rank, INPUT) for rank in range(3)]


@pytest.mark.parametrize(
    ("programs", "complaint"),
    [
        (one_shot(own_in_place), "counts ranks"),
        (one_shot(from_slots, puts=()), "was not put"),
        (one_shot(lambda rank: from_slots(rank)[:2]), "ends with"),
        ([*one_shot(from_slots)[:2], []], "numbers of barriers"),
    ],
)
def test_the_checker_finds_what_is_wrong(programs, complaint):
    assert check_supersteps("all_reduce", Team((0,) * 3), one_shot(from_slots), 1)
    with pytest.raises(PlanError, match=complaint):
        check_supersteps("all_reduce", Team((0,) * 3), programs, 1)
