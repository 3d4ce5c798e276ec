"""16-bit floats are added in float32, and rounded once within a host and once between hosts."""

import ml_dtypes
import numpy as np
import pytest

from ringcomm.support import partial_sums
from ringcomm.testing import Simulation
from tests.operations.cases import fake_hosts
from tests.ranks import on_ranks

BF16, F16 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16)


def operands(size, count, dtype):
    return np.random.default_rng(count).uniform(-1, 3, (size, count)).astype(dtype)


def folded(rows, op="sum", hosts=None):
    """The left fold in float32; with `hosts`, of each host's rounded fold."""
    ufunc, count = np.multiply if op == "product" else np.add, len(rows)
    if hosts and (op, rows.dtype) != ("product", F16):
        most = max(map(hosts.count, hosts))
        scale = most if op == "avg" else 1
        local = [rows[[each == host for each in hosts]] for host in dict.fromkeys(hosts)]
        sums = [ufunc.accumulate(each.astype("f4"))[-1] / np.float32(scale) for each in local]
        rows, count = np.array(sums).astype(rows.dtype), count / scale
    total = ufunc.accumulate(rows.astype("f4"))[-1]
    return (total / np.float32(count if op == "avg" else 1)).astype(rows.dtype)


async def check(group, counts, hosts=None, **options):
    size, me = group.world_size, group.rank
    for count, dtype, op in counts:
        rows = operands(size, count, dtype)
        mine, total = rows[me], folded(rows, op, hosts)
        assert np.array_equal(await group.all_reduce(mine.copy(), op, **options), total)
        assert np.array_equal(await group.all_reduce(mine, op, out=0 * mine, **options), total)
        got = await group.reduce_scatter(mine, op, **options)
        assert np.array_equal(got, np.array_split(total, size)[me])
        for root in 0, size - 2:
            got = await group.reduce(mine.copy(), root, op, **options)
            assert me != root or np.array_equal(got, total)
        many = await group.all_reduce([mine.copy(), np.ones(1), mine[:3].copy()], op, **options)
        assert np.array_equal(many[0], total)
        assert np.array_equal(many[2], total[:3])
        assert np.array_equal(await group.scan(mine, op, **options), folded(rows[: me + 1], op))
        got = await group.exscan(mine, op, **options)
        assert not me or np.array_equal(got, folded(rows[:me], op))


SHORT = (0, F16, "sum"), (1, BF16, "avg"), (50, F16, "product"), (333, BF16, "sum")
ALL = *SHORT, (20_001, F16, "avg"), (300_001, BF16, "sum")


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(
    ("backend", "options"), [("cpu", {}), ("cpu", {"key": "k"}), ("tcp", {})], ids=str
)
async def test_one_host_rounds_once(size, backend, options):
    async def body(group):
        await check(group, ALL, **options)

    await on_ranks(size, body, backend=backend, segment_size=65536)


async def test_so_do_a_subgroup_s_first_calls_and_shared_arrays():
    async def body(group):
        await check(await group.new_group([2, 0, 1]), SHORT[1:2])
        rows, x = operands(3, 300_000, BF16), await group.empty(300_000, BF16)
        x[:] = rows[group.rank]
        assert np.array_equal(await group.all_reduce(x, "avg"), folded(rows, "avg"))

    await on_ranks(3, body)


@pytest.mark.parametrize(
    "options", [{}, {"key": "k"}, {"deterministic": True}], ids=["slots", "messages", "flat"]
)
@pytest.mark.parametrize("hosts", ["aaabbb", "abaca"])
async def test_several_hosts_round_once_more(monkeypatch, hosts, options):
    fake_hosts(monkeypatch, hosts)
    levels = None if "deterministic" in options else hosts
    await on_ranks(len(hosts), lambda group: check(group, ALL[:-1], levels, **options))


@pytest.mark.parametrize(("size", "per_host"), [(6, 1), (18, 18), (10, 2)])
def test_many_ranks(size, per_host):
    hosts = [rank // per_host for rank in range(size)] if 1 < per_host < size else None
    cases = [(3000, BF16, "avg")]
    Simulation(size, ranks_per_host=per_host).run(check, cases, hosts)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("algorithm", [None, "ring", "tree"])
async def test_what_fits_does_not_overflow_on_the_way(size, algorithm):
    async def body(group):
        x = np.array([60000, 60000, -60000][group.rank], F16)
        mean = await group.all_reduce(np.full(5, 60000, F16), "avg", algorithm=algorithm)
        return set(mean), size == 2 or await group.all_reduce(x, algorithm=algorithm) == 60000

    assert await on_ranks(size, body) == [({60000}, True)] * size


@pytest.mark.parametrize("options", [{}, {"key": "k"}], ids=["slots", "messages"])
@pytest.mark.parametrize("hosts", ["aabb", "aaab", "aabbc"])
async def test_what_fits_does_not_overflow_within_a_host(monkeypatch, hosts, options):
    fake_hosts(monkeypatch, hosts)
    nan, inf, tiny = np.nan, np.inf, 2.0**-24
    columns = [
        ([49152, 40960, 0, -57344], 32768),
        ([-65280, -512, 0, 65504], -288),
        ([49152, 49152, 0, 0], inf),
        ([49152, 49152, 0, -inf], -inf),
        ([inf, 1, 0, -65504], inf),
        ([inf, 1, 0, -inf], nan),
        ([1, 1, 1, nan], nan),
        ([tiny, tiny, 0, tiny], 3 * tiny),
    ]
    rows = np.array([[*terms[:3], *[0] * (len(hosts) - 4), terms[3]] for terms, _ in columns], F16)

    async def body(group):
        for repeats in 1, 9000:
            mine = np.tile(rows[:, group.rank], repeats)
            total = np.tile([total for _, total in columns], repeats)
            last = group.world_size - 1
            share = np.array_split(total, last + 1)[group.rank]
            np.testing.assert_equal(await group.reduce_scatter(mine, **options), share)
            for root in 0, last:
                got = await group.reduce(mine.copy(), root, **options)
                np.testing.assert_equal(got, total if group.rank == root else None)
            np.testing.assert_equal((await group.all_reduce([mine.copy()], **options))[0], total)
            np.testing.assert_equal(await group.all_reduce(mine, **options), total)
        factor = [512, 512, 2**-9, 2**-8, 1][group.rank]
        assert await group.all_reduce(np.array([factor], F16), "product", **options) == 2

    await on_ranks(len(hosts), body)


@pytest.mark.parametrize(("ranks", "bits"), [(2, 11), (3, 10), (16, 9), (100, 8)])
def test_a_host_s_sum_keeps_its_leading_bits(ranks, bits):
    terms = np.random.default_rng(ranks).uniform(-9000, 65000, (ranks, 5000)).astype(F16)
    rows, partial, out = [*terms.view("u2")], np.empty(5000, "u2"), np.empty(5000, "u2")
    within, between = partial_sums.formats(ranks)
    within.fold(np.add, rows, partial)
    between.fold(np.add, [partial, *(row ^ 0x8000 for row in rows)], out)
    error = np.abs(out.view(F16).astype(float))
    assert np.all(error <= np.abs(terms.astype(float).sum(0)) * 2.0**-bits + 1)


@pytest.mark.parametrize("per_host", [1, 2])
def test_no_rank_sends_more_than_for_integers_of_that_size(per_host):
    async def body(group, dtype):
        x = np.ones(120_000, dtype)
        await group.all_reduce(x)
        await group.reduce_scatter(x)
        await group.reduce(x, 1)
        return sum(each["bytes_sent"] for each in group.stats()["peers"].values())

    def most(dtype):
        return max(Simulation(6, ranks_per_host=per_host).run(body, dtype))

    assert 0 < most(BF16) == most(F16) <= most(np.int16)


@pytest.mark.parametrize("accumulate", ["deferred", "eager"])
@pytest.mark.parametrize("dtype", [BF16, F16])
async def test_a_window_rounds_once(accumulate, dtype):
    big = 256 if dtype == BF16 else 2048

    async def body(group):
        window = await group.window({"w": np.zeros(5, dtype)}, accumulate)
        totals = []
        for ones in [(0, 1, 1), (7, 0, 1), (0, 0, 0)]:
            async with window.epoch():
                for value in [big] * (group.rank == 0) + [1] * ones[group.rank]:
                    await window.scatter_accumulate("w", np.full(15, value, dtype))
            totals.append(set(window.accumulated["w"].astype(int) - big))
        return totals

    assert await on_ranks(3, body) == [[{2}, {8}, {0}]] * 3


def test_a_rank_s_own_contributions_to_a_window_need_not_fit():
    async def body(group):
        window = await group.window({"w": np.zeros(1, F16)})
        async with window.epoch():
            for value in [[40000, 40000], [-60000]][group.rank]:
                await window.scatter_accumulate("w", np.full(2, value, F16))
        return window.accumulated["w"].tolist()

    assert Simulation(2, ranks_per_host=1).run(body) == [[20000]] * 2
