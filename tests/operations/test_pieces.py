"""The short cuts of the collectives whose pieces carry a label."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from ringcomm import MismatchError
from tests.ranks import on_ranks

VIEWS = {
    "the array": lambda x: x,
    "its rows, reversed": lambda x: list(x[::-1]),
    "a buffer": lambda x: np.frombuffer(x.data, x.dtype).reshape(x.shape)[::-1],
    "a buffer for each row": lambda x: [np.asarray(row.data) for row in x[::-1]],
    "strides from one element": lambda x: as_strided(x[:1, :1], x.shape, x.strides)[::-1],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
async def test_out_may_overlap_the_pieces_through_any_view(view):
    xs = np.random.default_rng(0).random((3, 3, 3000))

    async def body(group):
        x = xs[group.rank].copy()
        out = view(x)
        await group.all_to_all(x, out=out, algorithm="pairwise")
        assert np.array_equal(out, xs[:, group.rank])

    await on_ranks(3, body, segment_size=4096)


async def test_pieces_arrive_whole_on_either_side_of_a_labels_room():
    async def body(group):
        for size in range(1030, 1090):  # a label for two ranks has 1,088 bytes
            xs = np.random.default_rng(size).integers(256, size=(2, 2, size), dtype=np.uint8)
            for out in None, np.zeros((2, size), np.uint8):
                results = await group.all_to_all(xs[group.rank], out=out)
                assert np.array_equal(results, xs[:, group.rank])

    await on_ranks(2, body)


@pytest.mark.parametrize("size", [2, 3])
async def test_the_same_layouts_again_are_checked_against_what_the_others_give(size):
    """Ranks 0 and 1 keep their layouts, while the last two exchange ever longer pieces."""

    def piece(step, src, dst):
        length = 40**step if size == 3 and src + dst == 3 else 4
        return np.random.default_rng([step, src, dst]).random(length)

    async def body(group):
        me, everyone = group.rank, range(size)
        for step in 0, 1, 1, 2, 3, 0:
            wanted = [piece(step, src, me) for src in everyone]
            out = [np.zeros_like(each) for each in wanted]
            await group.all_to_all([piece(step, me, dst) for dst in everyone], out=out)
            assert all(map(np.array_equal, out, wanted))
        for length in 4, 4, 4, 5:
            await group.scatter(
                None if me else [np.ones(4), *[np.ones(length)] * (size - 1)], out=np.zeros(4)
            )

    errors = await on_ranks(size, body, errors=True)
    assert {type(error) for error in errors[1:]} == {MismatchError}
    assert "float64[5]" in str(errors[1])


@pytest.mark.parametrize(
    "out", [np.zeros((60, 50)), np.zeros((50, 60), np.int64)], ids=["shape", "dtype"]
)
async def test_an_out_of_the_right_length_must_still_fit_the_piece(out):
    async def body(group):
        pieces = None if group.rank else np.ones((2, 50, 60))
        await group.scatter(pieces, out=out if group.rank else None)

    error = (await on_ranks(2, body, errors=True))[1]
    assert (type(error), error.ranks) == (MismatchError, [1])
    assert not out.any()


async def test_other_tasks_run_while_pieces_that_overlap_out_are_copied(monkeypatch):
    pauses = []

    async def note(self):
        pauses.append(self)

    async def body(group):
        x = np.full((2, 4 << 20), group.rank, np.uint8)
        await group.all_to_all(x, out=x)
        assert (x.T == [0, 1]).all()

    monkeypatch.setattr("ringcomm.engine.waiting.LoopWaiter.pause", note)
    await on_ranks(2, body)
    assert len(pauses) >= 16  # one for each MiB on each rank
