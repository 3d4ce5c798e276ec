"""The 16-bit kernels against numpy's float16 and ml_dtypes' bfloat16."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import ml_dtypes
import numpy as np
import pytest
import torch

from ringcomm.support.half import BFLOAT16, FLOAT16

DTYPES = {FLOAT16: np.float16, BFLOAT16: ml_dtypes.bfloat16}
EVERY = np.arange(1 << 16, dtype=np.uint16)
UFUNCS = [np.add, np.multiply, np.minimum, np.maximum]


@pytest.fixture(params=DTYPES, ids=lambda half: half.name)
def half(request):
    return request.param


@pytest.fixture(params=["numpy", "torch"])
def library(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr("ringcomm.support.half._loaded_torch", lambda: None)


def wide(half, bits):
    with np.errstate(all="ignore"):
        return bits.view(DTYPES[half]).astype(np.float32)


def rounded(half, floats):
    with np.errstate(all="ignore"):
        return floats.astype(DTYPES[half]).view(np.uint16)


def answer(half, ufunc, a, b):
    with np.errstate(all="ignore"):
        x, y = wide(half, a), wide(half, b)
        result = rounded(half, ufunc(x, y))
    if ufunc in (np.minimum, np.maximum):  # IEEE 754 puts -0 below +0; numpy picks either.
        result = np.where(x == y, a | b if ufunc is np.minimum else a & b, result)
    return result


def one_nan(half, bits):
    return np.where(np.isnan(wide(half, bits)), rounded(half, np.float32([np.nan])), bits)


def below(half, limit):
    """Every number of lesser magnitude. One large number sends its block down a slower path."""
    return EVERY[np.abs(wide(half, EVERY)) < limit]


def awkward(array):
    """A read-only, unaligned copy."""
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1)


def test_widen_is_exact_for_every_number(half):
    for bits in (EVERY, below(half, np.inf), awkward(below(half, np.inf)), EVERY[:9], EVERY[:0]):
        floats, expected = half.widen(bits), wide(half, bits)
        np.testing.assert_array_equal(floats, expected, strict=True)
        np.testing.assert_array_equal(np.signbit(floats), np.signbit(expected))


def test_narrow_is_right_on_and_beside_every_tie(half):
    upper = np.arange(1 << 20, dtype=np.uint32) << 12
    floats = np.concatenate([upper - 1, upper, upper + 1]).view(np.float32)
    in_range = floats[np.abs(floats) < 65520]
    for given in (floats, awkward(in_range), in_range[::5000].copy(), floats[:0]):
        before, out = given.tobytes(), np.empty(len(given), np.uint16)
        assert half.narrow(given, out) is out
        assert np.array_equal(out, one_nan(half, rounded(half, given)))
        assert given.tobytes() == before


@pytest.mark.parametrize("portable", [True, False])
@pytest.mark.parametrize("ufunc", UFUNCS)
@pytest.mark.usefixtures("library")
def test_kernel_rounds_once_for_every_left_operand(half, ufunc, portable):
    rng, kernel = np.random.default_rng(0), half.kernel(ufunc, portable)
    for a in (EVERY, below(half, np.inf), below(half, 32768), below(half, 255), EVERY[::64].copy()):
        others = [a, a ^ 0x8000, np.roll(a, 1) ^ 0x8000, np.zeros_like(a), np.roll(a, 1024)]
        for b in others + [rng.permutation(a) for _ in range(4)]:
            out = np.empty_like(a)
            kernel(a, b, out)
            got = out if portable else one_nan(half, out)
            assert np.array_equal(got, one_nan(half, answer(half, ufunc, a, b)))


@pytest.mark.parametrize("portable", [True, False])
@pytest.mark.parametrize("ufunc", UFUNCS)
@pytest.mark.parametrize("count", [0, 1, 777, 70_001])
@pytest.mark.usefixtures("library")
def test_kernel_works_in_place_and_on_awkward_memory(half, ufunc, portable, count):
    a, b = rounded(half, np.random.default_rng(count).standard_normal((2, count), np.float32))
    kernel, left, right = half.kernel(ufunc, portable), a.copy(), b.copy()
    unaligned = np.frombuffer(bytearray(2 * count + 1), np.uint16, offset=1)
    kernel(left, awkward(b), left)
    kernel(a, right, right)
    kernel(awkward(a), b, unaligned)
    for out in (left, right, unaligned):
        assert np.array_equal(out, answer(half, ufunc, a, b))


@pytest.mark.usefixtures("library")
@pytest.mark.parametrize("ufunc", UFUNCS)
def test_a_fold_is_float32_s_rounded_once(half, ufunc):
    rng = np.random.default_rng(0)
    for pool in EVERY[EVERY != 0x8000], below(half, 60000)[1:-1], below(half, 4):
        pool = pool[pool != 0x8000]  # numpy's minimum takes either zero
        for ranks, count, divisor in (1, 300, 3), (2, 5000, 2), (3, 9, 0), (7, 40_000, 7):
            divisor *= ufunc is np.add
            operands = list(rng.choice(pool, (ranks, count)))
            with np.errstate(all="ignore"):
                exact = reduce(ufunc, [wide(half, x) for x in operands]) / np.float32(divisor or 1)
            out = operands[ranks // 2]
            operands[0] = awkward(operands[0])
            half.fold(ufunc, operands, out, divisor)
            assert np.array_equal(out, one_nan(half, rounded(half, exact)))


@pytest.mark.usefixtures("library")
def test_threads_do_not_share_scratch(half):
    def is_right(seed):
        a, b = np.random.default_rng(seed).choice(below(half, 100), (2, 200_000))
        out = np.empty_like(a)
        half.kernel(np.add, portable=True)(a, b, out)
        return np.array_equal(out, answer(half, np.add, a, b))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(16)))


@pytest.mark.usefixtures("library")
def test_float16_subnormals_survive_a_thread_that_flushes_them():
    a, out = below(FLOAT16, 1), np.empty_like(below(FLOAT16, 1))
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush subnormals")
    try:
        FLOAT16.kernel(np.add, portable=True)(a, a, out)
    finally:
        torch.set_flush_denormal(False)
    assert np.array_equal(out, answer(FLOAT16, np.add, a, a))


def test_refuses_other_ufuncs_and_unequal_lengths(half):
    with pytest.raises(ValueError, match="kernel for subtract"):
        half.kernel(np.subtract, portable=True)
    with pytest.raises(ValueError, match="3 and 4 elements"):
        half.widen(EVERY[:3], np.empty(4, np.float32))


TORCH_SCRIPT = """
import sys, numpy as np, psutil
from ringcomm.support.half import BFLOAT16, FLOAT16
x = np.zeros(1 << 18, np.uint16)
kernels = [h.kernel(u, False) for h in (BFLOAT16, FLOAT16) for u in (np.add, np.multiply)]
kernels[0](x, x, x)
assert "torch" not in sys.modules
import torch
calls, add = [], torch.add
torch.add = lambda *args, **options: calls.append(add(*args, **options))
threads = psutil.Process().num_threads()
for kernel in kernels:
    kernel(x, np.frombuffer(x.tobytes(), np.uint16), x)
    BFLOAT16.fold(np.add, [x, x, x], x, 3)
assert calls
assert psutil.Process().num_threads() == threads
"""


def test_torch_is_used_only_once_loaded_and_starts_no_threads():
    subprocess.run([sys.executable, "-W", "error", "-c", TORCH_SCRIPT], check=True)
