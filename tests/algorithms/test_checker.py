"""The checker, fed wrong schedules of each kind."""

import dataclasses

import pytest

from ringcomm.algorithms.registry import ALGORITHMS, Algorithm, Order
from ringcomm.algorithms.steps import Buffer, Combine, Copy, Recv, Send, Span, Team
from tests.algorithms.checker import PlanError, check

IN, OUT, TMP = (Span(buffer) for buffer in Buffer)
IN1, OUT1, TMP1 = (Span(buffer, 1) for buffer in Buffer)
GIVES = [[Send(0, IN)]]


def run(collective, *programs, chunks=1, redundant=True):
    def program(team, rank):
        return iter(programs[rank])

    algorithm = Algorithm(
        collective, "test", program, lambda _: chunks, "", "", redundant=redundant
    )
    return check(algorithm, Team((0,) * len(programs)))


def exchange(peer, mine_first, snapshot=True):
    return [[Send(peer, IN, snapshot), Combine(peer, OUT, IN, mine_first)]]


def test_accepts_a_right_schedule():
    assert run("all_reduce", exchange(1, True), exchange(0, False)) == (Order.LEFT_FOLD, True)


WRONG = [
    ("in place of chunk 0 of ranks", "reduce", [[Recv(1, OUT)]], GIVES),
    ("twice", "reduce", [[Combine(1, OUT, IN)], [Combine(1, OUT, OUT)]], GIVES * 2),
    ("never writes", "reduce", [[Combine(1, TMP, IN)]], GIVES),
    ("another order", "all_reduce", exchange(1, True), exchange(0, True)),
    ("deadlock", "reduce", [[Combine(1, OUT, IN)]], GIVES * 2),
    ("deadlock", "reduce", [[Combine(1, OUT, IN)]], []),
    (
        "deadlock",
        "all_reduce",
        [[Send(1, IN, snapshot=True)], [Combine(1, OUT, IN)]],
        [[Send(0, IN, snapshot=True)], [Combine(0, OUT, IN, False)]],
    ),
    ("in place: .* overwrites", "all_reduce", exchange(1, True, False), exchange(0, False)),
    (
        "in place: counts",
        "reduce",
        [[Recv(1, OUT)], [Combine(1, OUT, IN)]],
        GIVES * 2,
    ),
    ("overwrites", "broadcast", [[Send(1, OUT), Recv(1, OUT)]], []),
    ("overwrites", "scan", [[Copy(IN, OUT)], [Copy(IN, OUT), Send(1, OUT, snapshot=True)]], []),
    ("overwrites", "reduce", [[Recv(1, TMP), Combine(1, OUT, TMP)]], GIVES * 2),
    ("write the same", "reduce", [[Combine(1, OUT, IN), Combine(2, OUT, IN)]], GIVES, GIVES),
    ("unwritten", "reduce", [[Combine(1, OUT, OUT)]], GIVES),
    ("unwritten", "reduce", [[Combine(1, OUT, IN)]], [[Send(0, TMP)]]),
    ("writes to INPUT", "reduce", [[Combine(1, IN, IN)]], GIVES),
    ("OUTPUT lacks", "reduce", [[Combine(1, OUT, IN)]], [[Copy(IN, OUT)], *GIVES]),
    ("OUTPUT lacks", "exscan", [[Copy(IN, OUT)]]),
    ("INPUT lacks", "broadcast", [[Send(1, IN)]], [[Recv(0, OUT)]]),
    ("SCRATCH lacks", "reduce", [[Recv(1, TMP1)]], GIVES),
    ("not another rank", "reduce", [[Send(0, IN), Recv(0, OUT)]]),
    ("not another rank", "broadcast", [[Send(-1, OUT)]], []),
    ("round is empty", "barrier", [[]]),
    ("without hearing from ranks .1.", "barrier", [[Send(1, TMP)]], [[Recv(0, TMP)]]),
    (
        "rank 1.* without hearing from ranks .2.",
        "barrier",
        [[Recv(1, TMP)], [Recv(2, TMP), Send(1, TMP)], [Send(2, TMP)]],
        [[Send(0, TMP)], [Recv(0, TMP)]],
        [[Send(0, TMP)], [Recv(0, TMP)]],
    ),
]

WRONG_CHUNKS = [
    ("other chunks", "broadcast", [[Send(1, OUT)]], [[Recv(0, OUT1)]]),
    ("other chunks", "broadcast", [[Send(1, OUT)]], [[Recv(0, Span(Buffer.OUTPUT, 0, 2))]]),
    ("changes chunk numbers", "gather", [[Copy(IN, OUT1)]], []),
    ("INPUT lacks", "gather", [[Copy(IN, OUT), Recv(1, OUT1)]], GIVES),
    (
        "ends with chunk 1 of ranks .1. in place of chunk 0",
        "all_to_all",
        [[Copy(IN, OUT), Send(1, IN1), Recv(1, OUT1)]],
        [[Copy(IN1, OUT1), Send(0, IN1), Recv(0, OUT)]],
    ),
]


@pytest.mark.parametrize(
    ("chunks", "case"), [(1, case) for case in WRONG] + [(2, case) for case in WRONG_CHUNKS]
)
def test_rejects(chunks, case):
    complaint, *schedule = case
    with pytest.raises(PlanError, match=complaint):
        run(*schedule, chunks=chunks)


@pytest.mark.parametrize(
    ("name", "claim", "complaint"),
    [
        ("ring", {"order": Order.RANKS}, "keeps ANY"),
        ("tree", {"order": Order.LEFT_FOLD}, "keeps RANKS"),
        ("recursive_doubling", {"redundant": False}, "not declared redundant"),
    ],
)
def test_rejects_a_false_declaration(name, claim, complaint):
    with pytest.raises(PlanError, match=complaint):
        check(dataclasses.replace(ALGORITHMS["all_reduce"][name], **claim), Team((0,) * 4))


@pytest.mark.parametrize("collective", ALGORITHMS)
def test_misses_no_dropped_step(collective):
    team = Team((0, 1, 0, 1, 1), root=2)
    for algorithm in ALGORITHMS[collective].values():
        programs = [
            [list(steps) for steps in algorithm.rounds(team, rank)] for rank in range(team.size)
        ]
        broken = dataclasses.replace(algorithm, rounds=lambda _, r, p=programs: filter(None, p[r]))
        for steps in (steps for program in programs for steps in program):
            for index in range(len(steps)):
                dropped = steps.pop(index)
                with pytest.raises(PlanError):
                    check(broken, team)
                steps.insert(index, dropped)
