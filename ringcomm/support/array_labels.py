"""The labels of a Series, a table or a `DataArray`, as a short text that ranks can compare.

Labels are compared by value and order. The width of the dtype that holds them does not count, nor
does an index's name, nor the zone in which an instant is written.
"""

import hashlib
import sys
from typing import Any

import numpy as np

_SHOWN = 3
_SHOWN_LENGTH = 20


def labels(x: Any) -> str | None:
    """The first labels of each axis, and a digest of them all. `None` if `x` has none.

    An axis that is labelled 0, 1, 2 and so on counts as having none, since its labels are its
    positions. So a Series with the default index matches a plain array.
    """
    if type(x) is np.ndarray:
        return None
    parts = [f"{name} {text}" for name, axis in _axes(x) if (text := _describe(axis))]
    return ", ".join(parts) or None


def shard_labels(x: Any, *, ragged: bool) -> str | None:
    """As `labels`, for an array that is gathered, and so may be some rows of a larger table.

    Row numbers do not count. If it is `ragged`, rows are not lined up, so no label of theirs does.
    """
    rows = str(x.dims[0]) if _is(x, "xarray", "DataArray") and x.dims else "index"
    parts = [
        f"{name} {text}"
        for name, axis in _axes(x)
        if name != rows or not (ragged or _is(axis, "pandas", "RangeIndex"))
        if (text := _describe(axis))
    ]
    return ", ".join(parts) or None


def _is(x: Any, library: str, *classes: str) -> bool:
    module = sys.modules.get(library)
    return module is not None and any(isinstance(x, getattr(module, name, ())) for name in classes)


def _axes(x: Any) -> list[tuple[str, Any]]:
    if _is(x, "pandas", "Series", "DataFrame"):
        return list(zip(("index", "columns"), x.axes, strict=False))
    if _is(x, "xarray", "DataArray"):
        indexes = [(str(name), x.indexes[name]) for name in x.dims if name in x.indexes]
        units = [x.attrs["units"]] if "units" in x.attrs else []
        is_named = any(name != f"dim_{axis}" for axis, name in enumerate(x.dims))
        return [("dims", x.dims if is_named else []), *indexes, ("units", units)]
    if _is(x, "polars", "DataFrame"):
        return [("columns", x.columns)]
    if _is(x, "pyarrow", "Table", "RecordBatch"):
        return [("columns", x.schema.names)]
    return []


def _describe(axis: Any) -> str | None:
    """`None` for an axis that is labelled by position."""
    if not len(axis) or (_is(axis, "pandas", "RangeIndex") and (axis.start, axis.step) == (0, 1)):
        return None
    values = _values(axis)
    if values.dtype.kind == "i" and np.array_equal(values, np.arange(len(values))):
        return None
    shown = [_show(label) for label in values[:_SHOWN]] + ["..."] * (len(values) > _SHOWN)
    return f"[{', '.join(shown)}] #{hashlib.sha256(_bytes(values)).hexdigest()[:16]}"


def _show(label: Any) -> str:
    if isinstance(label, np.datetime64 | np.timedelta64):
        return str(label.astype(f"{label.dtype.kind}8[s]"))
    return ascii(_plain(label))[:_SHOWN_LENGTH]


def _values(axis: Any) -> Any:
    """The labels as an array: of int64 if they are whole numbers, and in UTC if they are times."""
    if not _is(axis, "pandas", "Index"):
        return np.array(axis, object)
    axis = axis.to_flat_index().infer_objects()
    values = np.asarray(axis.tz_convert(None) if getattr(axis, "tz", None) else axis)
    if values.dtype.kind in "iuf":
        with np.errstate(invalid="ignore"):
            whole = values.astype("<i8")
        if np.array_equal(whole, values):
            return whole
    return values


def _bytes(values: Any) -> bytes:
    kind: str = values.dtype.kind
    if kind == "i":
        parts = [values]
    elif kind == "f":
        parts = [np.where(np.isnan(values), np.nan, values + 0.0).astype("<f8")]  # one NaN, one 0
    elif kind in "mM":
        seconds = values.astype(f"<{kind}8[s]")  # no one unit holds every time
        parts = [seconds, (values - seconds).astype("<m8[ns]")]
    else:
        return ascii(list(map(_plain, values.tolist()))).encode()
    return kind.encode() + b"".join(part.tobytes() for part in parts)


def _plain(label: Any) -> Any:
    """A label as Python's own type, so that equal labels print alike."""
    if isinstance(label, tuple):
        return tuple(map(_plain, label))
    if isinstance(label, np.number | np.bool_ | np.character):
        label = label.item()
    return int(label) if isinstance(label, float) and label.is_integer() else label
