"""What counts as an array, and which dtypes move."""

import ml_dtypes
import numpy as np
import pandas as pd
import pytest

from ringcomm.support import arrays
from ringcomm.testing import local_groups
from tests.ranks import each


def structure(formats, offsets, **more):
    names = [f"f{n}" for n in range(len(formats))]
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, **more})


REVERSED = structure(["<i4", "<f8"], [8, 0])
STRUCTURES = {
    "reversed": REVERSED,
    "overlapping": structure(["<u4", "<u2", "u1"], [0, 0, 3]),
    "gaps": structure(["u1", ">i2"], [3, 9], itemsize=20),
    "titles": structure(["u1", "<i2"], [0, 1], titles=["first", None]),
    "nested": np.dtype([("a", REVERSED, (2,)), ("b", "M8[s]")]),
    "bfloat16": np.dtype([("a", ml_dtypes.bfloat16, (2,)), ("b", [("c", ml_dtypes.bfloat16)])]),
    "metadata": np.dtype([("a", np.dtype("<i4", metadata={"unit": "m"}))]),
    "blank name": np.dtype({"names": ["", "a"], "formats": ["V2", "u1"]}),
    "no fields": np.dtype([]),
    "columns": np.zeros(1, "i4,f8,i2")[["f2", "f0"]].dtype,
}


def leaves(x):
    if x.dtype.names is None:
        return x.tobytes()
    return [leaves(x[name]) for name in x.dtype.names]


@pytest.mark.parametrize("backend", ["tcp", "auto"])
async def test_structures_of_any_layout_move_on_every_route(backend):
    async def routes(group, x):
        peer = 1 - group.rank
        await group.send(x, peer)
        await group.send(x, peer)
        await group.store.set(f"x{group.rank}", x)
        return [
            await group.recv(peer),
            await group.recv(peer, out=np.zeros_like(x)),
            await group.broadcast(x if peer else np.zeros_like(x)),
            (await group.all_gather(x))[peer],
            (await group.all_gather_v(x))[peer],
            await group.scatter([x, x]),
            (await group.all_to_all([x, x]))[peer],
            (await group.all_to_all([x, x], out=[np.zeros_like(x), np.zeros_like(x)]))[peer],
            (await group.all_gather_object({"x": x}))[peer]["x"],
            await group.store.get(f"x{group.rank}"),
        ]

    async with local_groups(2, config=backend) as groups:
        for name, dtype in STRUCTURES.items():
            data = bytearray(np.random.default_rng(0).bytes(6 * dtype.itemsize))
            whole = np.ndarray(6, dtype, data)
            for x in whole, whole[::2]:
                for results in await each(groups, lambda group, x=x: routes(group, x)):
                    for got in results:
                        assert (got.dtype, leaves(got)) == (dtype, leaves(x)), name


class Immutable:
    """Offers what a JAX array does: a read-only view, and DLPack for numpy's own types only."""

    def __init__(self, array):
        self._array = array.view()
        self._array.flags.writeable = False

    def __array__(self, dtype=None, copy=None):
        return self._array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)


class OnlyDlpack:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)


class Copies:
    def __init__(self, array):
        self._array = array

    def __array__(self, dtype=None, copy=None):
        return self._array.copy()


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [(Immutable, ml_dtypes.bfloat16), (OnlyDlpack, "f4"), (Copies, "i8"), (pd.Series, "f8")],
)
async def test_other_libraries_arrays_are_inputs(kind, dtype):
    async def main(group):
        x = kind(np.array([1, 2 + group.rank], dtype))
        return await group.all_reduce(x, out=np.empty(2, dtype)), await group.all_gather(x)

    async with local_groups(2) as groups:
        for total, gathered in await each(groups, main):
            assert (total.dtype, total.tolist()) == (dtype, [2, 5])
            assert (gathered.dtype, gathered.tolist()) == (dtype, [[1, 2], [1, 3]])


@pytest.mark.parametrize("kind", [Immutable, Copies])
async def test_an_input_that_cannot_take_the_result_is_told_to_use_out(kind):
    async with local_groups(1) as (group,):
        with pytest.raises(ValueError, match=f"{kind.__name__}.*out="):
            await group.all_reduce(kind(np.ones(3)))


def test_a_view_of_another_library_s_memory_is_written_in_place():
    class Views(Copies):
        def __array__(self, dtype=None, copy=None):
            return self._array[:]

    arrays.view(Views(memory := np.zeros(2)), writable=True)[:] = 3
    assert memory.tolist() == [3, 3]


def test_refusals_point_to_what_works():
    with pytest.raises(ValueError, match=r"scalar: pass np\.array\(x\)"):
        arrays.view(np.float64(1), writable=True)
    with pytest.raises(TypeError, match=r"not float: pass np\.array\(x\)"):
        arrays.view(1.0)
    with pytest.raises(TypeError, match="numpy cannot read this OnlyDlpack"):
        arrays.view(OnlyDlpack(np.zeros(1, "datetime64[s]")))


def test_equal_dtypes_have_one_form_whichever_is_seen_first():
    for first in 0, 1:
        aligned = np.dtype([(f"kind{first}", "u1"), ("x", "f8")], align=True)
        spelled = np.dtype({"names": aligned.names, "formats": ["u1", "f8"], "offsets": [0, 8]})
        for pair in (
            (aligned, spelled),
            (np.dtype([("p", aligned, 2)]), np.dtype([("p", spelled, 2)])),
            (np.dtype((np.record, aligned)), spelled),
        ):
            forms = []
            for dtype in pair[first], pair[1 - first]:
                for cached in arrays.portable, arrays.dtype_name, arrays._encode:
                    cached.cache_clear()
                layout = arrays.Layout.of(np.zeros(2, dtype))
                forms.append((arrays.dtype_name(dtype), repr(layout), layout.encode()))
            assert forms[0] == forms[1]


def test_what_no_rank_could_receive_is_refused():
    wide = np.zeros(1, [(f"column{n}", "u1") for n in range(9000)])
    with pytest.raises(ValueError, match=r"dtype takes \d+ bytes.*limit"):
        arrays.view(wide)
    with pytest.raises(ValueError, match="more than this machine's memory"):
        arrays.view(np.broadcast_to(0.0, (1 << 25, 1 << 25)))
    for shape in (1 << 60,), (0, 1 << 40, 1 << 40), (1 << 70,):
        with pytest.raises(ValueError, match="no rank can hold"):
            arrays.Layout(np.dtype("f8"), shape).encode()
