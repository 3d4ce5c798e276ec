"""What `op=` may be."""

import math
import operator
import statistics
import typing

import ml_dtypes
import numpy as np
import pytest
import torch

from ringcomm import ReduceOp, reductions
from ringcomm.testing import local_groups
from tests.ranks import each

MEANINGS = {
    ReduceOp.SUM: ["Sum", sum, math.fsum, np.sum, np.add, np.add.reduce, np.ndarray.sum, torch.sum],
    ReduceOp.PRODUCT: ["prod", math.prod, np.prod, np.multiply, torch.prod],
    ReduceOp.MIN: [min, np.min, np.amin, np.minimum, torch.min, torch.Tensor.min],
    ReduceOp.MAX: [max, np.max, np.amax, np.maximum.reduce, torch.amax],
    ReduceOp.AVG: [np.mean, np.average, statistics.mean, torch.mean],
}


def test_a_function_of_one_collection_is_taken_for_what_it_means():
    for op, spellings in MEANINGS.items():
        assert [reductions.resolve(spelling) for spelling in spellings] == [op] * len(spellings)


def test_the_names_that_a_type_checker_allows_cover_every_op():
    assert set(map(reductions.resolve, typing.get_args(reductions.OpName))) == set(ReduceOp)


def test_one_that_means_no_op_is_refused():
    for op in any, np.all, np.nanmin, np.nansum, np.median, np.std, np.concatenate, np.linalg.norm:
        with pytest.raises(TypeError, match=f"op={op.__name__} works on one collection"):
            reductions.resolve(op)
    with pytest.raises(TypeError, match="op=sqrt is not"):
        reductions.resolve(np.sqrt)


def test_functions_of_two_values_stay_the_user_s():
    def sum(a, b):
        return a

    for op in sum, operator.add, np.matmul, np.dot, np.fmin, np.append, math.gcd, torch.maximum:
        assert reductions.resolve(op) is op


@pytest.mark.parametrize(
    ("op", "a", "b", "expected"),
    [
        (sum, np.array([1, 2]), np.array([3, 4]), [4, 6]),
        (sum, True, True, 2),
        (math.prod, 2**40, 2**40, 2**80),
        (min, (1, 9), (2, 0), (1, 9)),
        (np.min, 5, 0, 0),
        (np.max, np.array([1, 4]), np.array([3, 2]), [3, 4]),
        ("min", torch.tensor([1, 4]), torch.tensor([3, 2]), [1, 2]),
        (np.add, [1], [2], [3]),
        (operator.add, [1], [2], [1, 2]),
    ],
)
def test_an_op_on_two_objects(op, a, b, expected):
    result = reductions.for_objects(op)(a, b)
    assert (result.tolist() if hasattr(result, "tolist") else result) == expected


@pytest.mark.parametrize(
    ("dtype", "terms", "divisor", "expected"),
    [
        (ml_dtypes.bfloat16, [256] + [1] * 15, 0, 272),
        (np.float16, [60000, 60000, -60000], 0, 60000),
        (np.float16, [60000, 60000], 2, 60000),
    ],
)
def test_16_bit_floats_are_summed_in_float32(dtype, terms, divisor, expected):
    operands = [np.full(3, term, dtype).view(np.uint16) for term in terms]
    reductions.reduction(ReduceOp.SUM, np.dtype(dtype)).fold(operands, operands[0], divisor)
    assert operands[0].view(dtype).tolist() == [expected] * 3


async def test_an_op_without_quotes_reduces_over_the_ranks():
    async def main(group):
        x = np.array([1.0, 2.0, 3.0]) + group.rank
        return [(await group.all_reduce(x.copy(), op)).tolist() for op in (sum, np.min, "prod")]

    async with local_groups(2) as groups:
        assert await each(groups, main) == [[[3, 5, 7], [1, 2, 3], [2, 6, 12]]] * 2
