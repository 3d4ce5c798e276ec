"""The collectives whose pieces carry a label."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from ringcomm import MismatchError
from tests.operations.cases import count_turns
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


@pytest.mark.parametrize("fields", [1, 20, 400])
async def test_small_pieces_may_overlap_out_however_long_their_layouts_are(fields):
    dtype = np.dtype([(f"field{n}", "u1") for n in range(fields)])
    xs = np.random.default_rng(0).integers(256, size=(3, 3, 600 // fields * fields), dtype="u1")

    async def body(group):
        x = xs[group.rank].copy().view(dtype)
        await group.all_to_all(x, out=x[::-1], algorithm="pairwise")
        assert np.array_equal(x[::-1].view("u1"), xs[:, group.rank])

    await on_ranks(3, body, segment_size=128)


async def test_pieces_arrive_whole_on_either_side_of_a_labels_room():
    async def body(group):
        for size in range(1030, 1090):  # a label for two ranks has 1,088 bytes
            xs = np.random.default_rng(size).integers(256, size=(2, 2, size), dtype=np.uint8)
            for out in None, np.zeros((2, size), np.uint8):
                results = await group.all_to_all(xs[group.rank], out=out)
                assert np.array_equal(results, xs[:, group.rank])

    await on_ranks(2, body)


LENGTHS = 4, 2000, 20_000, 40_000, 300_000
"""Of float64: in the label, in one segment, in several, and longer than a slot."""


@pytest.mark.parametrize("usual", LENGTHS)
async def test_a_rank_whose_layouts_repeat_follows_the_others_when_theirs_change(usual):
    async def body(group):
        me, everyone = group.rank, range(3)
        shared = await group.empty((3, usual), float)
        for step, length in enumerate([usual, usual, *LENGTHS, usual, usual]):

            def piece(src, dst, step=step, length=length):
                size = length if {src, dst} == {1, 2} else usual
                return np.random.default_rng([step, src, dst]).random(size)

            pieces, wanted = [piece(me, n) for n in everyone], [piece(n, me) for n in everyone]
            if step == 1 and me == 2:
                shared[:], pieces = pieces, shared
            await group.all_to_all(pieces, out=(out := [0 * each for each in wanted]))
            assert all(map(np.array_equal, out, wanted))
            await group.scatter(pieces, 1, out=(mine := 0 * wanted[1]))
            assert np.array_equal(mine, wanted[1])

    await on_ranks(3, body)


@pytest.mark.parametrize("length", LENGTHS)
async def test_a_piece_that_no_longer_fits_its_out_is_a_mismatch(length):
    async def body(group):
        for extra in 0, 0, 0, 1:
            pieces = None if group.rank else [np.ones(length), np.ones(length + extra)]
            await group.scatter(pieces, out=np.zeros(length))

    error = (await on_ranks(2, body, errors=True))[1]
    assert (type(error), error.ranks) == (MismatchError, [1])
    assert f"float64[{length + 1}]" in str(error)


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
    async def body(group):
        x = np.full((2, 4 << 20), group.rank, np.uint8)
        await group.all_to_all(x, out=x)
        assert (x.T == [0, 1]).all()

    assert await count_turns(monkeypatch, body) >= 8  # one for each MiB
