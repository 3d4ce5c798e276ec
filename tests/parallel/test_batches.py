import itertools
import random

import numpy as np
import pytest

from ringcomm.parallel import plan_batches


def loads(plan, costs):
    return sorted((sum(costs[i] for batch in rank for i in batch) for rank in plan), reverse=True)


@pytest.mark.parametrize(
    ("lengths", "cap", "mode", "expected"),
    [
        ([12, 3, 3, 2, 2, 2], 12, "decoupled", [12, 12]),
        ([12, 3, 3, 2, 2, 2], 12, "aligned", [16, 8]),
        ([16, 9, 8, 4, 3, 3, 3, 2], 16, "decoupled", [16, 11, 11, 10]),
        ([16, 9, 8, 4, 3, 3, 3, 2], 16, "aligned", [18, 12, 11, 7]),
        ([8, 7, 6, 5, 4], None, "decoupled", [15, 15]),  # differencing alone gives 16 and 14
    ],
)
def test_known_loads(lengths, cap, mode, expected):
    assert loads(plan_batches(lengths, len(expected), cap, mode=mode), lengths) == expected


@pytest.mark.parametrize("mode", ["decoupled", "aligned"])
@pytest.mark.parametrize("seed", range(60))
def test_every_plan_keeps_the_rules(seed, mode):
    rng = random.Random(seed)
    ranks, cap = rng.randint(1, 9), rng.choice([10, 100, 1000])
    lengths = [min(cap, int(rng.expovariate(3 / cap))) for _ in range(rng.randint(0, 60))]
    cost = rng.choice([None, lambda n: n * n / 7])
    plan = plan_batches(lengths, ranks, cap, mode=mode, cost=cost)

    assert plan == plan_batches(np.array(lengths, np.int32), ranks, cap, mode=mode, cost=cost)
    assert len(plan) == ranks
    batches = [batch for rank in plan for batch in rank]
    assert sorted(itertools.chain(*batches)) == list(range(len(lengths)))
    assert all(sum(lengths[i] for i in batch) <= cap for batch in batches)
    costs = list(map(cost or float, lengths))
    heaviest, *_ = totals = loads(plan, costs)
    assert heaviest - totals[-1] <= max(costs, default=0) + 1e-6
    if mode == "aligned":
        counts = [sum(map(len, rank)) for rank in plan]
        assert max(counts) - min(counts) <= 1
        assert len({len(rank) for rank in plan}) == 1
        assert all(all(rank) or count < len(rank) for rank, count in zip(plan, counts, strict=True))
    else:
        assert all(batches)


def fewest(lengths, cap, fills=()):
    if not lengths:
        return len(fills)
    first, *rest = lengths
    choices = [(*fills[:i], fill + first, *fills[i + 1 :]) for i, fill in enumerate(fills)]
    return min(fewest(rest, cap, new) for new in [*choices, (*fills, first)] if max(new) <= cap)


def test_microbatches_are_the_fewest_that_fit():
    rng = random.Random(0)
    cases = [[8, 8, 6, 6, 6, 6], *([rng.randint(4, 11) for _ in range(8)] for _ in range(100))]
    for lengths in cases:  # best-fit needs three for the first
        assert len(plan_batches(lengths, 1, 20)[0]) == fewest(lengths, 20)


def test_cost_decides_the_split():
    lengths = [4, 2, 2, 2, 2]
    for cost in (lambda n: n * n, [16, 4, 4, 4, 4]):
        assert sorted(plan_batches(lengths, 2, None, cost=cost)) == [[[0]], [[1, 2, 3, 4]]]


@pytest.mark.parametrize("mode", ["decoupled", "aligned"])
def test_a_large_plan_is_even(mode):
    lengths = np.random.default_rng(0).lognormal(6, 1, 10_000).clip(1, 8192).astype(int)
    totals = loads(plan_batches(lengths, 64, 8192, mode=mode), lengths)
    assert totals[0] - totals[-1] <= 2


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (([3, 9], 2, 8), {}, ValueError, "sample 1 has 9 tokens, more than max_tokens = 8"),
        (([3, -1], 2, 8), {}, ValueError, "length of sample 1 must be at least 0"),
        (([2.5], 2, 8), {}, TypeError, "length of sample 0 must be an integer"),
        (([1], 0, 8), {}, ValueError, "world_size"),
        (([1], 1, 0), {}, ValueError, "max_tokens"),
        (([1], 1, 8), {"mode": "even"}, ValueError, "'decoupled' or 'aligned'"),
        (([1], 1, 8), {"cost": [1, 2]}, ValueError, "1 samples but 2 costs"),
        (([1], 1, 8), {"cost": lambda n: float("nan")}, ValueError, "cost of sample 0"),
    ],
)
def test_bad_arguments_are_named(arguments, options, error, message):
    with pytest.raises(error, match=message):
        plan_batches(*arguments, **options)
