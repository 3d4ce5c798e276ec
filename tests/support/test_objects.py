import collections
import enum

import numpy as np
import pytest
import torch

from ringcomm import ProtocolError
from ringcomm.support import limits, objects
from tests.operations.cases import NUMERIC, OTHER, dress, same, values

LEAVES = [None, True, 0, -(2**63), 2**64, -(2**200), 1.5, float("nan"), 2j, "", "é\udc80", b"\xff"]
LEAVES += [np.float64(2), np.int8(-3), np.True_, np.str_("a"), np.datetime64("2020-02-02")]


def again(value):
    return objects.decode(objects.encode(value).copy())


def nested(rng, depth):
    kind = rng.integers(5) if depth else 0
    if not kind:
        return LEAVES[rng.integers(len(LEAVES))]
    items = [nested(rng, depth - 1) for _ in range(rng.integers(4))]
    keyed = {(n, nested(rng, 0)): item for n, item in enumerate(items)}
    return [items, tuple(items), keyed, frozenset([nested(rng, 0)])][kind - 1]


def test_plain_data_keeps_its_types():
    rng = np.random.default_rng(0)
    for value in [*LEAVES, set(), {1}, *(nested(rng, 4) for _ in range(300))]:
        assert repr(again(value)) == repr(value)


def test_subclasses_arrive_as_their_base():
    Point, Level = collections.namedtuple("Point", "x"), enum.IntEnum("Level", "LOW")
    got = again([Point(1), collections.OrderedDict(a=1), Level.LOW, bytearray(b"x")])
    assert repr(got) == repr([(1,), {"a": 1}, 1, b"x"])


@pytest.mark.parametrize("dtype", NUMERIC + OTHER, ids=str)
def test_nested_arrays_arrive_aligned_and_writable(dtype):
    rng = np.random.default_rng(1)
    sent = [values(rng, dtype, shape) for shape in [(3,), (), (2, 3), (0, 2)]]
    for got, x in zip(again({"k": [dress(rng, x) for x in sent]})["k"], sent, strict=True):
        same(got, x)
        assert got.flags.aligned
        assert got.flags.writeable


@pytest.mark.parametrize("dtype", [torch.int32, torch.bfloat16, torch.float8_e5m2], ids=str)
def test_tensors_stay_tensors(dtype):
    x = torch.arange(6).reshape(2, 3).to(dtype).T
    (got,) = again([x])
    assert (got.dtype, got.tolist()) == (dtype, x.tolist())


def test_what_is_not_plain_data_is_refused():
    for value in object(), print, range(3), np.array([None]), np.ma.array([1], mask=[True]):
        with pytest.raises(TypeError):
            objects.encode({"k": value})
    cycle = []
    cycle.append(cycle)
    with pytest.raises(ValueError, match=str(limits.NESTING)):
        objects.encode(cycle)


def test_every_truncation_is_a_protocol_error():
    data = objects.encode({"a": (1, "b"), "x": np.arange(4)})
    for length in range(len(data)):
        with pytest.raises(ProtocolError):
            objects.decode(data[:length].copy())
