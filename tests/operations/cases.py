"""Seeded arrays with distinct values, and the worlds that the conformance suite runs in."""

import threading

import ml_dtypes
import numpy as np
import pytest

from ringcomm.engine import ENDED, Call, Copy
from ringcomm.engine.progress import Progress
from ringcomm.rendezvous.membership import Membership
from ringcomm.support import system
from tests.ranks import on_ranks

try:
    import torch
except ImportError:  # the cases then leave tensors out
    torch = None

both_transports = pytest.mark.parametrize("backend", ["tcp", "cpu"])
worlds = pytest.mark.parametrize(
    ("size", "hosts", "settings"),
    [
        pytest.param(size, hosts, settings, id="-".join(map(str, [size, *settings.values()])))
        for size, hosts, settings in [
            (1, None, {"backend": "tcp", "segment_size": 64}),
            (2, None, {"backend": "tcp"}),
            (2, None, {"backend": "cpu", "segment_size": 64, "early_limit": 0}),
            (3, None, {"backend": "tcp", "segment_size": 100, "early_limit": 0}),
            (3, None, {"backend": "cpu"}),
            (4, None, {"backend": "cpu", "segment_size": 12_000, "early_limit": 30_000}),
            (5, "abaca", {"backend": "auto", "segment_size": 256}),
            (6, "aaabbb", {"backend": "auto"}),
            (7, None, {"backend": "tcp", "segment_size": 2048, "early_limit": 5000}),
            (8, None, {"backend": "cpu"}),
            (9, "abcdefghi", {"backend": "tcp"}),
        ]
    ],
)

BF16 = np.dtype(ml_dtypes.bfloat16)
NUMERIC = [
    *map(
        np.dtype,
        [
            "?",
            "i1",
            "u1",
            "i2",
            "u2",
            "i4",
            "u4",
            "i8",
            "u8",
            "f2",
            "f4",
            "f8",
            "g",
            "c8",
            "c16",
            ">i4",
            ">f8",
            ">f2",
        ],
    ),
    BF16,
]
OTHER = [
    *map(np.dtype, ["M8[ns]", "m8[s]", "S5", "U3", ">U2", "V3", ml_dtypes.float8_e4m3fn]),
    np.dtype([("a", "u1"), ("b", ">f4", (2,)), ("c", [("d", "S2")])]),
    np.dtype([("a", "u1"), ("b", "f8")], align=True),
]
UFUNCS = {
    "sum": np.add,
    "avg": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


def fake_hosts(monkeypatch, hosts):
    """Put rank r on the host `hosts[r]`. Each rank joins on a thread of its own."""
    if hosts:
        here, join = threading.local(), Membership.join

        def join_on_host(self, options):
            async def run():
                here.host = hosts[options.rank]
                await join(self, options)

            return run()

        monkeypatch.setattr(Membership, "join", join_on_host)
        monkeypatch.setattr(system, "host_identity", lambda: getattr(here, "host", hosts[0]))


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def any_shape(rng, settings):
    """The last of them spans several segments, or else several shared-memory slots."""
    long = settings.get("segment_size", 40_000) * 3 // 4 + int(rng.integers(9))
    return pick(rng, [(), (0,), (3, 0), (1,), (7,), (5, 3), (11, 2, 3), (long,), (long,)])


def any_op(rng, dtype):
    floating = dtype.kind in "fc" or dtype == BF16
    return pick(rng, ["sum", "product", "min", "max", *(["avg"] if floating else [*UFUNCS][5:])])


def values(rng, dtype, shape, op="sum"):
    """Random, and such that reducing nine of them is exact in any order."""
    if dtype in OTHER:
        count = int(np.prod(shape))
        kept = np.frombuffer(rng.bytes(count * dtype.itemsize), dtype)
        if dtype.kind == "U":
            kept = rng.integers(0, 99, count).astype(dtype)
        return kept.reshape(shape).copy()
    if dtype.kind in "iub":
        return np.asarray(rng.integers(0, 2 if dtype.kind == "b" else 1 << 62, shape)).astype(dtype)
    if op == "product":
        drawn = rng.choice([-2, -1, 0.5, 1, 2], shape)
        return np.asarray(
            drawn * (1j ** rng.integers(4, size=shape) if dtype.kind == "c" else 1), dtype
        )
    high = 14 if dtype.itemsize == 2 else 100_000
    drawn = rng.integers(-high, high, shape)
    return np.asarray(
        drawn + (1j * rng.integers(high, size=shape) if dtype.kind == "c" else 0), dtype
    )


def fold(op, operands):
    """The left fold, with 16-bit floats accumulated in float32 and rounded once."""
    dtype = operands[0].dtype
    wide = np.float32 if dtype == BF16 or dtype.type is np.float16 else dtype.type
    with np.errstate(all="ignore"):
        result = operands[0].astype(wide)
        for operand in operands[1:]:
            result = UFUNCS[op](result, operand.astype(wide))
        return np.asarray(result / len(operands) if op == "avg" else result).astype(dtype)


def tensor(array):
    if array.dtype == BF16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def any_kind(rng, dtype):
    torch_has_it = torch and dtype.isnative and dtype not in OTHER and dtype.char != "g"
    return tensor if torch_has_it and rng.integers(3) == 0 else np.asarray


def dress(rng, array, kind=np.asarray):
    """A copy, laid out in one of several ways."""
    way = rng.integers(5) if array.ndim else 0
    if way == 1:
        return kind(array.copy(order="F"))
    if way == 2:
        room = np.zeros((*array.shape, 2), array.dtype)[..., 1]
    elif way == 3 and kind is np.asarray:
        room = np.zeros_like(array)[::-1]
    elif way == 4 and kind is np.asarray:  # not aligned
        room = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), 1)
    else:
        return kind(array.copy())
    room[...] = array
    return kind(room)


def plain(x):
    if not (torch and isinstance(x, torch.Tensor)):
        return x
    return x.view(torch.int16).numpy().view(BF16) if x.dtype == torch.bfloat16 else x.numpy()


def same(got, expected, kind=None):
    if kind:
        assert type(got) is (torch.Tensor if kind is tensor else np.ndarray)
    got = plain(got)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    if expected.dtype.names:
        for name in expected.dtype.names:
            assert got[name].tobytes() == expected[name].tobytes()
    elif expected.dtype in OTHER:
        assert got.tobytes() == expected.tobytes()
    else:
        assert np.array_equal(got, expected), (got, expected)


async def count_turns(monkeypatch, body):
    """How often a rank stops copying or converting, so that other work can run, in the mean."""
    turns, defer = [], Progress.defer

    def note(progress, work):
        if isinstance(work, Copy) or (isinstance(work, Call) and work._waiting is ENDED):
            turns.append(work)
        defer(progress, work)

    monkeypatch.setattr(Progress, "defer", note)
    monkeypatch.setattr(Copy.resume, "__defaults__", (0,))
    monkeypatch.setattr("ringcomm.engine.call.STEP", 0)
    await on_ranks(2, body)
    return len(turns) / 2
