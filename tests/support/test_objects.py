import collections
import enum
import tracemalloc

import msgpack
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


def test_subclasses_of_every_plain_type_arrive_as_their_base():
    plain = [2**70, 1.5, 2j, "é", b"x", [1], (1,), {1}, frozenset([1]), {"k": (1,)}]
    subclassed = [type("Sub", (type(value),), {})(value) for value in plain]
    for got, value in zip(again(subclassed), plain, strict=True):
        assert (type(got), got) == (type(value), value)
    ordered = collections.OrderedDict(a=1, b=2)
    ordered.move_to_end("a")
    assert list(again(ordered)) == ["b", "a"]


def test_an_array_that_occurs_twice_arrives_as_two():
    x, y = np.arange(3), np.ones(100)
    got = again({"a": x, "b": [(y, x)], np.int8(1): y[::2]})
    assert repr(got) == repr({"a": x, "b": [(y, x)], np.int8(1): y[::2]})
    assert not np.shares_memory(got["a"], got["b"][0][1])


def test_msgpack_s_own_types_cannot_pose_as_tags():
    for value in [msgpack.ExtType(6, b""), 1], msgpack.Timestamp(1), memoryview(b"x"):
        with pytest.raises(TypeError, match="cannot send"):
            objects.encode(value)
    stray = msgpack.packb([1, msgpack.ExtType(6, b"")])
    with pytest.raises(ProtocolError, match="tag"):
        objects.decode(np.frombuffer(len(stray).to_bytes(8, "little") + stray, np.uint8))


def doubled(leaf, wrap, times=40):
    for _ in range(times):
        leaf = wrap(leaf)
    return leaf


@pytest.mark.parametrize(
    ("build", "limit"),
    [
        (lambda: [bytes(1 << 20)] * 4096, None),
        (lambda: ["\u4e2d" * (1 << 18)] * 2000, None),
        (lambda: [1 << (1 << 20)] * 10_000, None),
        (lambda: doubled(0, lambda x: [x, x]), None),
        (lambda: doubled(np.ones(1), lambda x: (x, x)), None),
        (lambda: doubled(None, lambda x: {"a": x, "b": x}), None),
        (lambda: doubled(0.5, lambda x: collections.OrderedDict(a=x, b=x), 28), None),
        (lambda: np.broadcast_to(np.uint8(0), (1 << 30,)), limits.STORE_VALUE),
        (lambda: [bytes(1 << 20)] * 600, limits.STORE_VALUE),
    ],
    ids=["bytes", "text", "integers", "lists", "arrays", "dicts", "subclass", "array", "store"],
)
def test_a_large_object_is_refused_before_it_is_encoded(build, limit):
    value = build()
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="the limit is"):
            objects.encode(value, limit)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_whatever_just_fits_the_limit_is_taken():
    rng = np.random.default_rng(2)
    for value in [*LEAVES, 127, 128, 65535, -33, *(nested(rng, 4) for _ in range(100))]:
        size = len(objects.encode(value))
        assert len(objects.encode(value, size)) == size
        with pytest.raises(ValueError, match="limit"):
            objects.encode(value, size - 1)


def test_a_shared_part_counts_at_its_greatest_depth():
    part = doubled([bytes(100)], lambda x: [x], 60)
    with pytest.raises(ValueError, match="nests"):
        objects.encode([part, doubled(part, lambda x: [x], 60)])


def test_the_error_for_an_array_of_objects_points_to_what_works():
    x = np.array(["a", None], object)
    with pytest.raises(TypeError, match=r"tolist\(\)"):
        objects.encode(x)
    assert again(x.tolist()) == ["a", None]
