"""Refusing the arrays that carry more than their numbers, since only the numbers would travel.

No library is imported here. An array of one shows that it is loaded already.
"""

import sys
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np

_BOOKKEEPING = {
    "numpy.memmap": {"_mmap", "filename", "offset", "mode"},
    "numpy.matrix": {"_getitem"},
    "torch.Tensor": {"_is_param", "_is_buffer", "persistent"},
}
"""The attributes of these classes that say nothing about the values."""
_EXACT_IN_FLOAT64 = 1 << 53


def _refuse(x: Any, lost: str, advice: str) -> NoReturn:
    raise TypeError(f"this {type(x).__name__} would lose its {lost}: {advice}")


def _class_names(cls: type) -> frozenset[str]:
    return frozenset(f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in cls.__mro__)


def check_subclass(x: Any, plain: str) -> None:
    """For a subclass of `ndarray` or `Tensor`. `plain` is the code that gives its bare numbers."""
    names, advice = _class_names(type(x)), f"pass {plain} if the numbers alone are meant"
    if "numpy.MaskedArray" in names:
        raise TypeError("a masked array would lose its mask: pass its data and mask apart")
    if not isinstance(x, np.recarray):  # whose `unit` would be a field
        _check_unit(x)
    state: Any = object.__getstate__(x)
    attributes = {
        name
        for part in (state if type(state) is tuple else [state])
        for name, value in (part or {}).items()
        if value is not None
    }
    for name in names & _BOOKKEEPING.keys():
        attributes -= _BOOKKEEPING[name]
    if attributes:
        _refuse(x, f"attributes ({', '.join(sorted(attributes))})", advice)
    if isinstance(x, np.ndarray) and type(x).__array_ufunc__ is not np.ndarray.__array_ufunc__:
        _refuse(x, "own arithmetic", advice)


def _check_unit(x: Any) -> None:
    for name in "unit", "units":
        if (unit := getattr(x, name, None)) is not None:
            advice = "convert it to a unit that the ranks agree on, and pass its numbers"
            _refuse(x, f"unit ({unit})", advice)


def check_foreign(x: Any) -> None:
    """For another library's array, which `np.asarray` would strip of all but its values."""
    names = _class_names(type(x))
    if "pandas.DataFrame" in names:
        _check_frame(x)
    elif names & {"pandas.Series", "pandas.Index", "pandas.ExtensionArray"}:
        _check_pandas(x, x)
    elif names & {"pyarrow.Array", "pyarrow.ChunkedArray"}:
        _check_arrow(x, [x])
    elif names & {"pyarrow.Table", "pyarrow.RecordBatch"}:
        _check_arrow(x, x.columns)
    elif names & {"polars.Series", "polars.DataFrame"}:
        for column in x.get_columns() if "polars.DataFrame" in names else [x]:
            is_categorical = type(column.dtype).__name__ in ("Categorical", "Enum")
            zone = getattr(column.dtype, "time_zone", None)
            _check_column(x, is_categorical, zone, column.null_count())
    elif names & {"xarray.DataArray", "xarray.Variable"}:
        if type(x.data) is not np.ndarray:
            check_foreign(x.data)
    else:
        _check_unit(x)
        if isinstance(getattr(x, "mask", None), np.ndarray):
            _refuse(x, "mask", "pass its data and mask apart")


def _check_column(x: Any, is_categorical: bool, zone: object, has_missing: object) -> None:
    if is_categorical:
        _refuse(x, "categories", "convert it to plain values, or pass its codes")
    if zone is not None:
        _refuse(x, f"time zone ({zone})", "convert it to UTC, and remove the zone")
    if has_missing:
        _refuse(x, "missing values", "fill or drop them, or convert it to floats with NaN")


def _check_frame(frame: Any) -> None:
    dtypes = frame.dtypes.tolist()
    is_mixed = {dtype.kind for dtype in dtypes} not in ({"i"}, {"u"})
    for number, dtype in enumerate(dtypes):
        if not isinstance(dtype, np.dtype):
            _check_pandas(frame, frame.iloc[:, number])
        if is_mixed and dtype.kind in "iu" and len(frame):
            column = np.asarray(frame.iloc[:, number])
            if max(int(column.max()), -int(column.min())) > _EXACT_IN_FLOAT64:
                lost = f"large integers in the column {frame.columns[number]!r}"
                _refuse(frame, lost, "pass columns of different dtypes apart")


def _check_pandas(x: Any, column: Any) -> None:
    if isinstance(dtype := column.dtype, np.dtype):
        return
    if hasattr(dtype, "units"):
        _check_unit(column.array.quantity)
    arrow = getattr(dtype, "pyarrow_dtype", None)
    _check_column(
        x,
        dtype.name == "category" or hasattr(arrow, "index_type"),
        getattr(arrow or dtype, "tz", None),
        getattr(dtype, "na_value", None) is sys.modules["pandas"].NA and column.isna().any(),
    )


def _check_arrow(x: Any, columns: Iterable[Any]) -> None:
    for column in columns:
        kind = column.type
        _check_column(x, hasattr(kind, "index_type"), getattr(kind, "tz", None), column.null_count)
