"""Every registered algorithm, through the checker and against its stated cost."""

import math
import random
from collections import Counter

import pytest

from ringcomm.algorithms.registry import ALGORITHMS, Order
from ringcomm.algorithms.steps import Buffer, Combine, Copy, Send, Span, Team
from tests.algorithms.checker import check

EVERY = [algorithm for by_name in ALGORITHMS.values() for algorithm in by_name.values()]
HIERARCHICAL = [algorithm for algorithm in EVERY if algorithm.name == "hierarchical"]
ROOTED = {"reduce", "broadcast", "gather", "scatter"}
REDUCING = {"all_reduce", "reduce", "reduce_scatter", "scan", "exscan"}


def label(algorithm):
    return f"{algorithm.collective}-{algorithm.name}"


def placements(size):
    """One host, a host each, blocks, interleaved, and uneven with arbitrary host numbers."""
    rng = random.Random(size)
    return {
        (0,) * size,
        tuple(range(size)),
        tuple(rank // 4 for rank in range(size)),
        tuple(rank % 3 for rank in range(size)),
        tuple(rng.choice([9, 9, 9, 2, 5, 5, 40]) for _ in range(size)),
    }


def teams(algorithm, sizes=range(1, 34)):
    for size in sizes:
        roots = range(size) if size <= 9 else {0, 1, size // 2, size - 2, size - 1}
        for hosts in placements(size) if algorithm in HIERARCHICAL else [(0,) * size]:
            for root in roots if algorithm.collective in ROOTED else [0]:
                yield Team(hosts, root)


def steps(algorithm, team, rank, kind):
    return [
        step for round_ in algorithm.rounds(team, rank) for step in round_ if type(step) is kind
    ]


def transfers(algorithm, team):
    for rank in range(team.size):
        for send in steps(algorithm, team, rank, Send):
            yield rank, send.peer, send.source.length


@pytest.mark.parametrize("algorithm", EVERY, ids=label)
def test_is_correct_and_declares_exactly_what_it_keeps(algorithm):
    findings = [check(algorithm, team) for team in teams(algorithm)]
    kept = min(found.order for found in findings)
    assert algorithm.order == (kept if algorithm.collective in REDUCING else Order.ANY)
    assert algorithm.redundant == any(found.redundant for found in findings)


@pytest.mark.parametrize("algorithm", HIERARCHICAL, ids=label)
def test_data_crosses_each_link_once(algorithm):
    for team in teams(algorithm, [1, 2, 3, 5, 8, 12, 17, 24]):
        sent, received = Counter(), Counter()
        for source, target, length in transfers(algorithm, team):
            if team.hosts[source] != team.hosts[target]:
                sent[team.hosts[source]] += length
                received[team.hosts[target]] += length
        ranks = Counter(team.hosts)
        if algorithm.collective == "all_reduce":
            each = 2 * algorithm.chunks(team) * (len(ranks) - 1) / len(ranks)
            assert sent == received == Counter(dict.fromkeys(ranks, each))
            continue
        if algorithm.collective in ROOTED:
            needed = Counter(ranks.keys() - {team.hosts[team.root]})
        else:
            needed = Counter({host: team.size - count for host, count in ranks.items()})
        exact, other = (sent, received) if algorithm.collective in REDUCING else (received, sent)
        assert exact == needed
        assert max(other.values(), default=0) == max(needed.values(), default=0)


@pytest.mark.parametrize("algorithm", [a for a in EVERY if a not in HIERARCHICAL], ids=label)
def test_stated_traffic_is_what_the_busiest_rank_moves(algorithm):
    team = Team((0,) * 16)
    sent, received = Counter(), Counter()
    for source, target, length in transfers(algorithm, team):
        sent[source] += length
        received[target] += length
    formulas = {
        "0": 0,
        "S": 1,
        "2S": 2,
        "S log n": 4,
        "S(n-1)": 15,
        "S(n-1)/n": 15 / 16,
        "2S(n-1)/n": 30 / 16,
        "S(2n-1)/n": 31 / 16,
        "S(1 + log(n-1))": 5,
    }
    size = 0 if algorithm.collective == "barrier" else 1 / algorithm.chunks(team)
    assert max(*sent.values(), *received.values()) * size == formulas[algorithm.traffic]


@pytest.mark.parametrize("algorithm", EVERY, ids=label)
def test_a_plan_among_1024_ranks_has_linearly_many_steps(algorithm):
    team = Team(tuple(rank // 8 for rank in range(1024)), root=517)
    for rank in (0, 517, 1023):
        assert 0 < sum(map(len, algorithm.rounds(team, rank))) <= 4 * 1024


@pytest.mark.parametrize("algorithm", EVERY, ids=label)
def test_copies_no_more_than_its_own_chunk(algorithm):
    allowed = 0 if algorithm.collective in REDUCING - {"scan"} else 1
    for team in teams(algorithm, [2, 3, 6, 8]):
        for rank in range(team.size):
            assert sum(copy.into.length for copy in steps(algorithm, team, rank, Copy)) <= allowed


def test_two_ranks_all_reduce_in_one_exchange():
    mine, result = Span(Buffer.INPUT), Span(Buffer.OUTPUT)
    program = ALGORITHMS["all_reduce"]["recursive_doubling"].rounds(Team((0, 0)), 1)
    assert list(program) == [[Send(0, mine, snapshot=True), Combine(0, result, mine, False)]]


@pytest.mark.parametrize("collective", ["all_gather", "reduce_scatter", "all_to_all"])
def test_two_ranks_need_one_round(collective):
    for algorithm in (each for name, each in ALGORITHMS[collective].items() if name != "star"):
        assert [len(list(algorithm.rounds(Team((0, 0)), rank))) for rank in (0, 1)] == [1, 1]


@pytest.mark.parametrize("size", [2, 7, 16, 33])
def test_the_two_trees_run_side_by_side(size):
    """Clock a run in which a round takes one tick after its last peer has reached it."""
    team = Team((0,) * size)
    programs = [list(ALGORITHMS["all_reduce"]["double_tree"].rounds(team, r)) for r in range(size)]
    waiting = [list(program.pop(0)) for program in programs]
    ticks = 0
    while any(waiting):
        ticks += 1
        for rank in range(size):
            for send in [step for step in waiting[rank] if type(step) is Send]:
                theirs = waiting[send.peer]
                if met := [s for s in theirs if type(s) is not Send and s.peer == rank]:
                    theirs.remove(met[0])
                    waiting[rank].remove(send)
        waiting = [
            now or list(p.pop(0) if p else ()) for now, p in zip(waiting, programs, strict=True)
        ]
        assert ticks <= 3 * math.ceil(math.log2(size))
