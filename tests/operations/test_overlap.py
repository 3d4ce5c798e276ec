"""Results are those of the inputs as they were, whichever of them the outputs lie on."""

import numpy as np
import pytest

from tests.ranks import on_ranks


def rows(memory, size, shift=0):
    return [memory[shift + n * size : shift + (n + 1) * size] for n in range(3)]


OUTS = {
    "reversed": lambda memory, size: rows(memory, size)[::-1],
    "shifted": lambda memory, size: rows(memory, size, 1),
    "backwards": lambda memory, size: rows(memory[::-1], size),
}


@pytest.mark.parametrize("backend", ["tcp", "cpu"])
@pytest.mark.parametrize("size", [4, 40_000])
@pytest.mark.parametrize("outs", OUTS.values(), ids=OUTS)
async def test_outputs_may_overlap_any_input(backend, size, outs):
    before = np.random.default_rng(0).integers(0, 99, (3, 3 * size + 1)).astype(float)
    given = np.array([rows(each, size) for each in before])

    async def body(group):
        rank, memory = group.rank, np.empty(3 * size + 1)
        whole = memory[1:].reshape(3, size)
        for call, expected in (
            (lambda xs, out: group.all_reduce(xs, out=out), given.sum(0)),
            (lambda xs, out: group.all_to_all(xs, out=out), given[:, rank]),
            (lambda xs, out: group.scatter(xs, 1, out=out[0]), given[1, rank]),
            (lambda xs, out: group.all_reduce(xs[0], out=out[0]), given[:, 0].sum(0)),
            (lambda xs, _: group.all_gather(xs[1], out=whole), given[:, 1]),
            (lambda xs, _: group.gather(xs[1], 2, out=whole), given[:, 1] if rank == 2 else None),
        ):
            memory[:] = before[rank]
            assert np.array_equal(await call(rows(memory, size), outs(memory, size)), expected)

    await on_ranks(3, body, backend=backend)


@pytest.mark.parametrize("backend", ["tcp", "cpu"])
async def test_arrays_that_share_memory_are_reduced_to_a_root_once(backend):
    async def body(group):
        memory = np.arange(4.0)
        await group.reduce({"a": memory[1:], "b": memory, "c": memory}, 1)
        return memory.tolist()

    assert await on_ranks(2, body, backend=backend) == [[0, 1, 2, 3], [0, 2, 4, 6]]


@pytest.mark.parametrize("backend", ["cpu", "tcp"])
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("steps", [(2, 1), (1, 2), (3, 2), (-2, -1), (2, -1)], ids=str)
async def test_a_row_may_overlap_out_with_another_stride(backend, size, steps):
    """numpy's own assignment gets that wrong."""

    async def body(group):
        me, other = group.rank, size - 1 - group.rank
        for call, length in [
            (lambda x, out: group.scatter([x] * size, out=out), 8),
            (
                lambda x, out: group.all_to_all(
                    [x] * size, out=[out, out.copy()][:: 1 - 2 * me][:size]
                ),
                8,
            ),
            (lambda x, out: group.all_reduce(x, "max", out=out), 8),
            (lambda x, out: group.reduce_scatter(x, "max", out=out), 8 // size),
            (lambda x, out: group.sendrecv(x, other, other, out=out), 8),
        ]:
            memory = np.arange(24.0)
            x, out = memory[:: steps[0]][:8], memory[1:-1][:: steps[1]][:length]
            expected = x.copy() if length == 8 else np.split(x.copy(), size)[me]
            await call(x, out)
            assert np.array_equal(out, expected)

    await on_ranks(size, body, backend=backend)
