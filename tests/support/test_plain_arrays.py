"""An array that carries more than its numbers is refused, and one that does not is taken."""

import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from ringcomm.support import arrays, objects


def subclass(base=np.ndarray, attributes=(), **members):
    cls = type("Sub", (base,), members)
    x = np.ones(2).view(cls) if base is np.ndarray else torch.ones(2).as_subclass(cls)
    for name in attributes:
        setattr(x, name, "km")
    return x


class Quantity:
    units = "km"

    def __array__(self, dtype=None, copy=None):
        return np.ones(2)


def quantized():
    with warnings.catch_warnings(action="ignore"):
        return torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)


@pytest.mark.parametrize(
    ("build", "lost"),
    [
        (lambda: subclass(attributes=["unit"]), r"unit \(km\)"),
        (lambda: subclass(units="km"), r"unit \(km\)"),
        (lambda: subclass(attributes=["frame"]), r"attributes \(frame\)"),
        (lambda: subclass(attributes=["frame"], __slots__=["frame"]), r"attributes \(frame\)"),
        (lambda: subclass(__array_ufunc__=None), "own arithmetic"),
        (lambda: subclass(torch.Tensor, ["scale"]), r"attributes \(scale\)"),
        (Quantity, r"unit \(km\)"),
        (quantized, "scale"),
        (lambda: np.ma.array([1], mask=[True]), "mask"),
        (lambda: pd.Series([1, 2], dtype="category"), "categories"),
        (lambda: pd.Series([1, None], dtype="Int64"), "missing values"),
        (lambda: pd.Series(pd.to_datetime([0], utc=True)), "time zone"),
        (lambda: pd.DataFrame({"id": [2**53 + 1], "x": [0.5]}), "large integers"),
        (lambda: pa.array([1, None]), "missing values"),
        (lambda: pa.table({"t": pa.array([0], pa.timestamp("s", "UTC"))}), "time zone"),
    ],
)
def test_what_would_lose_its_meaning_is_refused(build, lost):
    with pytest.raises(TypeError, match=f"would lose its {lost}"):
        arrays.view(build())
    with pytest.raises(TypeError):
        objects.dumps([build()])


def test_what_is_only_its_numbers_is_written_in_place(tmp_path):
    for x in (
        np.memmap(tmp_path / "mapped", "f8", "w+", shape=2),
        np.zeros((1, 2)).view(np.matrix)[:, :],
        subclass(),
        subclass(torch.Tensor),
        torch.nn.Parameter(torch.ones(2)),
    ):
        arrays.view(x, writable=True)[...] = 7
        assert np.ravel(x.tolist()).tolist() == [7, 7]


def test_fields_and_labels_are_not_taken_for_units():
    assert arrays.view(np.rec.array([(1,)], names="unit")).tolist() == [(1,)]
    assert arrays.view(pd.Series({"unit": 1.0})).tolist() == [1.0]
    assert arrays.view(pd.Series([1], dtype="Int64")).tolist() == [1]


def test_an_arrow_array_does_not_arrive_as_numpy_s():
    with pytest.raises(TypeError, match="register_type"):
        objects.dumps(pa.array([1]))
