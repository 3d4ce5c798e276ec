import collections
import enum
import struct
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


@pytest.mark.parametrize(
    "value",
    [
        {"a": (1, ("b",)), (1, 2): None},
        {"a": [1, ["b"]]},
        [(1,), [2]],
        [1.5] * 10 + [(1,)],
        [2**64],
        {"k": [bytearray(b"x"), (bytearray(), b"y")]},
        bytearray(b"x"),
        [np.str_("a\0"), np.bytes_(b"a\0"), np.zeros(1, "i2,f4")[0]],
        collections.defaultdict(list, a=[1]),
        collections.Counter("aab"),
        np.rec.array([(1, 2.0)], names="a,b"),
        torch.Size([1, 2]),
    ],
    ids=ascii,
)
def test_lookalikes_are_not_taken_for_each_other(value):
    for got in objects.loads(objects.dumps(value)), among_long_arrays(value):
        assert repr(got) == repr(value)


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


def test_the_sender_of_a_subclass_is_told_to_register_it():
    plain = [2**70, 1, 1.5, 2j, "é", b"x", [1], (1,), {1}, frozenset([1]), {"k": (1,)}]
    for value in [
        *(type("Sub", (type(value),), {})(value) for value in plain),
        collections.namedtuple("Sub", "x")(1),
        enum.IntEnum("Sub", "LOW").LOW,
        enum.StrEnum("Sub", "LOW").LOW,
        np.ones(1).view(type("Sub", (np.ndarray,), {})),
        type("Sub", (np.float64,), {})(1),
        torch.ones(1).as_subclass(type("Sub", (torch.Tensor,), {})),
    ]:
        for holder in value, [0] * 9 + [value], {"k": (value,)}:
            with pytest.raises(TypeError, match=r"register_type\(Sub"):
                objects.dumps(holder)
    with pytest.raises(TypeError, match="default_factory"):
        objects.dumps(collections.defaultdict(lambda: 1))


def test_an_ordered_dict_keeps_its_order():
    ordered = collections.OrderedDict(a=1, b=2)
    ordered.move_to_end("a")
    assert repr(again(ordered)) == repr(ordered)


def among_long_arrays(value):
    return objects.decode(objects.pack([np.ones(100_000), value]).copy())[1]


def tied_model():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    model[1].weight = model[0].weight
    return model.append(torch.nn.BatchNorm1d(3))


@pytest.mark.parametrize("route", [again, among_long_arrays])
def test_a_state_dict_keeps_its_ties_and_its_metadata(route):
    sent, model = tied_model().state_dict(), tied_model()
    got = route(sent)
    assert (type(got), got._metadata) == (type(sent), sent._metadata)
    assert got["0.weight"].data_ptr() == got["1.weight"].data_ptr()
    assert len({tensor.data_ptr() for tensor in got.values()}) == len(sent) - 1
    model.load_state_dict(got)
    torch.testing.assert_close(model.state_dict(), sent, rtol=0, atol=0)


@pytest.mark.parametrize("route", [again, among_long_arrays])
def test_an_array_that_occurs_twice_arrives_as_one(route):
    x, weight = np.arange(4).reshape(2, 2), torch.nn.Parameter(torch.ones(2))
    sent = [x, {"k": (x,)}, x.copy(), x.T, x.view("f8"), x[:1], weight, weight, weight.detach()]
    got = route(sent)
    assert repr(got) == repr(sent)
    assert got[0] is got[1]["k"][0]
    assert not np.shares_memory(got[0], got[2])
    assert got[6] is got[7]
    assert got[6].data_ptr() == got[8].data_ptr()


def test_long_arrays_are_packed_once_each_where_they_lie():
    x = np.ones((300, 300))
    packed = objects.pack({"a": x, "b": x[:], "step": np.int64(1)})
    assert len(packed) < x.nbytes + 100
    assert np.shares_memory(np.asarray(packed[-x.nbytes :]), x)


def test_any_span_of_a_packed_object_is_that_span_of_its_dump():
    rng = np.random.default_rng(0)
    x = rng.random((7, 50, 110))
    record = np.frombuffer(rng.bytes(900), "i1,f8")
    value = [x, np.arange(3, dtype="i1"), x.T, x[:0], x[::2, ::-3], x[3, 4, ::2], record[::3]]
    value += np.array(5), np.broadcast_to(x[0, 0], (9, 110))
    packed, whole = objects.pack(value), bytes(objects.dumps(value))
    assert bytes(packed) == whole
    for start, power in zip(rng.integers(len(whole), size=400), rng.random(400) * 19, strict=True):
        assert bytes(packed[start:][: int(2**power)]) == whole[start:][: int(2**power)]


def test_arrays_in_read_only_memory_are_copied_and_stay_tied():
    x = np.arange(3)
    first, second = objects.loads(bytes(objects.dumps([x, x[:]])))
    first += 1
    assert second.tolist() == [1, 2, 3]


def test_an_object_that_lacks_bytes_of_its_arrays_is_a_protocol_error():
    with pytest.raises(ProtocolError):
        objects.loads(objects.dumps(np.arange(3))[:-1])


def test_msgpack_s_own_types_cannot_pose_as_tags():
    for value in [msgpack.ExtType(6, b""), 1], msgpack.Timestamp(1), memoryview(b"x"):
        with pytest.raises(TypeError, match="cannot send"):
            objects.encode(value)
    stray = objects.dumps([{1}, 2]).replace(b"\xc7\x00\x07\x01", b"\x01\xc7\x00\x07")
    with pytest.raises(ProtocolError, match="tag"):
        objects.loads(stray)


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


def forged(value, form=0, layouts=(), length=None):
    table = msgpack.packb([msgpack.packb(layout) for layout in layouts])
    end = 9 + len(value)
    return struct.pack("<BII", form, end, length or end + (not form) * len(table)) + value + table


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (forged(b"\xc0", length=limits.OBJECT + 1), "the limit is"),
        (forged(b"\xc0", form=3), "unknown form"),
        (forged(b"\xc7\x00\x06", form=1), "has a tag"),
        *((forged(b"\x91" * limits.NESTING + b"\x90", form), "nests") for form in range(3)),
        (forged(b"\x91" * 100_000 + b"\x90"), "cannot be read"),
        (forged(b"\xdd\x7f\xff\xff\xff"), "exceeds"),
        (forged(b"\xc6\x7f\xff\xff\xff"), "incomplete|exceeds"),
        (forged(b"\xc0", layouts=[["<f8", [1 << 30]]]), "too small"),
        (forged(b"\xc0", layouts=[["|O", [1]]]), "plain memory"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_an_object_that_claims_too_much_is_refused_before_allocating(data, text):
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError, match=text):
            objects.loads(data)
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
