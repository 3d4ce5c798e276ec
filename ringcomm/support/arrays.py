"""Seeing a user's array as numpy memory, and handing results back in the user's kind.

numpy cannot name torch's bfloat16 or 8-bit floats without a further package. Such a type is
represented by a one-field structured dtype that carries its name, so its bytes travel unchanged.
"""

import contextlib
import ctypes
import importlib
import math
import os
import sys
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import msgpack
import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from ringcomm.errors import ProtocolError
from ringcomm.support import limits, overlap, plain_arrays
from ringcomm.support.array_labels import labels as labels
from ringcomm.support.memory import copy_bytes

Array = NDArray[Any]
Dtype = np.dtype[Any]
Shape = tuple[int, ...]

_STAND_IN = "ringcomm:"
EMPTY: Array = np.empty(0, np.uint8)
_NDARRAY, _BYTE = np.ndarray, np.dtype(np.uint8)
_LARGE = 1 << 29
"""An array of fewer bytes is not checked for its size."""
_ADDRESS_SPACE = 1 << 47
_SHAPE_ROOM = 64 * 9 + 4
"""What a layout needs beside its dtype: 64 lengths, and two list headers."""


def is_tensor(x: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def is_expanded(tensor: Any) -> bool:
    """Whether several of a tensor's elements share an address, so that it cannot be written to."""
    if tensor.is_contiguous():
        return False
    unread = np.empty(1, np.uint8)
    return overlap.overlaps_itself(as_strided(unread, tensor.shape, tensor.stride()))


def view(x: Any, *, writable: bool = False) -> Array:
    """`x` as a numpy array over the same memory. One that is only read may be a copy.

    Raises `TypeError` if `x` carries more than its numbers, such as a unit, and `ValueError` if
    it is too large for any rank to receive. A tensor that is to be written gets a new version, so
    that autograd refuses to use what it has saved of it.
    """
    if type(x) is _NDARRAY and x.flags.carray and not x.dtype.flags:
        return x
    array: Array = x if type(x) is _NDARRAY else _adapt(x, writable)
    if writable and not array.flags.carray:  # which is contiguous and writable
        _check_fit_to_write(x, array)
    if array.dtype.flags or array.nbytes > _LARGE:  # numpy's own numbers have no flags
        _check_fit_to_send(array)
    return array


def views(items: Iterable[Any], *, writable: bool = False) -> dict[int, Array]:
    """The `view` of each, by its place."""
    found: dict[int, Array] = {}
    for x in items:
        is_plain = type(x) is _NDARRAY and x.flags.carray and not x.dtype.flags
        found[len(found)] = x if is_plain else view(x, writable=writable)
    return found


def _check_fit_to_write(x: Any, array: Array) -> None:
    if not array.flags.writeable:
        raise _read_only(x)
    if not array.flags.forc and overlap.overlaps_itself(array):
        raise ValueError(
            f"this call writes to the {type(x).__name__}, but some of its elements share memory, as"
            " in an expanded one: pass a copy"
        )


def _check_fit_to_send(array: Array) -> None:
    if array.dtype.hasobject:
        raise TypeError(
            f"the items of an array of {array.dtype} have no fixed size: convert it with astype(),"
            " or send its tolist() as an object"
        )
    portable(array.dtype)
    # An array that repeats its elements may be far larger than the memory that holds it.
    if array.nbytes > _LARGE and not array.flags.forc:
        low, high = np.lib.array_utils.byte_bounds(array)
        if array.nbytes > max(high - low, physical_memory()):
            raise ValueError(
                f"the array {Layout.of(array)} takes {array.nbytes} bytes once its repeated"
                " elements are written out, which is more than this machine's memory"
            )


@cache
def physical_memory() -> int:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):  # Windows has no sysconf
        return _ADDRESS_SPACE


def _read_only(x: Any) -> ValueError:
    if isinstance(x, np.generic):
        return ValueError("this call writes to its array, but got a scalar: pass np.array(x)")
    return ValueError(
        f"this call writes to the {type(x).__name__}, but it is read-only: pass a copy such as"
        " np.array(x), or a writable array as out= where the call takes one"
    )


def _adapt(x: Any, writable: bool) -> Array:
    if is_tensor(x):
        return _view_tensor(x, writable)
    if isinstance(x, np.ndarray):
        plain_arrays.check_subclass(x, "np.asarray(x)")
        return np.asarray(x)
    if hasattr(type(x), "__array__") or hasattr(x, "__array_interface__"):
        if not isinstance(x, np.generic):
            plain_arrays.check_foreign(x)
        array = np.asarray(x)
        # A result that is written to a copy would be lost, and a copy has a new address each time.
        if writable and array.size and not np.may_share_memory(array, np.asarray(x)):
            raise _read_only(x)
        return array
    if hasattr(type(x), "__dlpack__"):
        plain_arrays.check_foreign(x)
        try:
            return np.from_dlpack(x)
        except (BufferError, RuntimeError) as error:
            raise TypeError(f"numpy cannot read this {type(x).__name__}: {error}") from None
    try:
        return np.asarray(memoryview(x))
    except TypeError:
        hint = ": pass np.array(x)" if isinstance(x, int | float | complex | list | tuple) else ""
        raise TypeError(
            f"expected an array, a tensor or a buffer, not {type(x).__name__}{hint}"
        ) from None


def _view_tensor(tensor: Any, writable: bool) -> Array:
    torch = sys.modules["torch"]
    if not tensor.is_cpu or tensor.layout is not torch.strided:
        raise TypeError(f"expected a dense CPU tensor, not {tensor.layout} on {tensor.device}")
    if tensor.is_nested:
        raise TypeError("a nested tensor would lose its shapes: pass its unbind() as a list")
    if type(tensor) is not torch.Tensor and type(tensor) is not torch.nn.Parameter:
        plain_arrays.check_subclass(tensor, "x.as_subclass(torch.Tensor)")
    if tensor.is_conj() or tensor.is_neg():
        if writable:
            raise ValueError(
                "cannot write to a lazily conjugated tensor: call resolve_conj() first"
            )
        tensor = tensor.detach().resolve_conj().resolve_neg()
    if writable:
        torch.autograd.graph.increment_version(tensor)
    return footprint(tensor)


def footprint(tensor: Any) -> Array:
    """An array at a tensor's address and with its strides. Only that of a CPU's may be read."""
    size = tensor.element_size()
    return tensor_memory(tensor, tuple(tensor.shape), tuple([size * n for n in tensor.stride()]))


def tensor_memory(tensor: Any, shape: Shape | int, strides: Shape | None = None) -> Array:
    """An array over a CPU tensor's memory. `Tensor.numpy` would forbid resizing that for ever."""
    dtype = numpy_type(tensor.dtype)
    if address := tensor.data_ptr():
        memory = _memory_at(address)
        memory.owner = tensor
        return _NDARRAY(shape, dtype, memory, 0, strides)
    if tensor.numel():
        raise ValueError(f"this {type(tensor).__name__} has no memory of its own, or it was freed")
    return np.empty(shape, dtype)


class _Memory(ctypes.Array[ctypes.c_char]):
    """The bytes from an address on, which belong to its `owner`. One type serves all lengths."""

    __slots__ = ("owner",)
    _type_, _length_ = ctypes.c_char, sys.maxsize // 2
    owner: object


_memory_at: Callable[[int], Any] = _Memory.from_address


@cache
def numpy_type(dtype: Any) -> Dtype:
    """numpy's type for one of torch's, or a stand-in. Refuses quantized types."""
    if str(dtype).startswith(("torch.qint", "torch.quint")):
        raise TypeError(
            f"a quantized tensor ({dtype}) would lose its scale and zero point: pass its"
            " dequantize(), or its int_repr() with those two beside it"
        )
    try:
        found: Dtype = sys.modules["torch"].empty(0, dtype=dtype, device="cpu").numpy().dtype
    except TypeError:
        found = _stand_in(str(dtype).removeprefix("torch."), dtype.itemsize)
    return found


@cache
def _stand_in(name: str, size: int) -> Dtype:
    return np.dtype([(_STAND_IN + name, f"{'u' if size in (1, 2, 4, 8) else 'V'}{size}")])


def foreign_name(dtype: Dtype) -> str | None:
    """The name of a type from outside numpy, whether stood in for or from ml_dtypes."""
    if dtype.names and dtype.names[0].startswith(_STAND_IN):
        return dtype.names[0].removeprefix(_STAND_IN)
    return dtype.name if dtype.isbuiltin == 2 else None


def _map_foreign(dtype: Dtype, replace: Callable[[str, int], Dtype]) -> Dtype:
    """`dtype`, with `replace(name, size)` for each type from outside numpy, in fields too."""
    if name := foreign_name(dtype):
        return replace(name, dtype.itemsize)
    if dtype.subdtype:
        return np.dtype((_map_foreign(dtype.base, replace), dtype.shape))
    if not dtype.names:
        return dtype
    mapped: Dtype = np.dtype(_fields(dtype, lambda field: _map_foreign(field, replace)))
    return dtype if mapped == dtype else mapped


def _fields(dtype: Any, convert: Callable[[Dtype], Any]) -> Any:
    """numpy's dict form of a structure, which allows gaps, overlaps and any order of offsets."""
    fields = [dtype.fields[name] for name in dtype.names]
    return {
        "names": dtype.names,
        "formats": [convert(field[0]) for field in fields],
        "offsets": [field[1] for field in fields],
        "titles": [field[2] if field[2:] else None for field in fields],
        "itemsize": dtype.itemsize,
    }


@lru_cache(1024)
def portable(dtype: Dtype) -> Dtype:
    """The same type as a receiver builds it, with numpy alone. Equal types give the same one.

    Raises `ValueError` for a type whose description is too long to send.
    """
    try:
        data = msgpack.packb(_describe(_map_foreign(dtype, _stand_in)))
        if len(data) > limits.DTYPE - _SHAPE_ROOM:
            raise ValueError(
                f"the dtype takes {len(data)} bytes to describe; with a shape, the limit is"
                f" {limits.DTYPE}"
            )
        return _restore(msgpack.unpackb(data, use_list=False))
    except RecursionError:
        raise ValueError("the dtype nests too deep to describe") from None


@lru_cache(1024)
def dtype_name(dtype: Dtype) -> str:
    """The same text for equal types, however each was made."""
    return foreign_name(dtype) or str(dtype if dtype.hasobject else portable(dtype))


def like(model: Any, array: Array) -> Any:
    """A new `array` as the kind of thing that `model` is: a tensor, or else numpy."""
    return to_tensor(array) if is_tensor(model) else to_numpy(array)


def to_tensor(array: Array) -> Any:
    torch = importlib.import_module("torch")
    if name := foreign_name(array.dtype):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, name))
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))


def to_numpy(array: Array) -> Array:
    """Swap each stand-in for the real type, if ml_dtypes is there to give it."""
    if array.dtype.names:
        # A copy of the dtype, since its names can be assigned to, and the caches hold this one.
        real = _with_real_types(array.dtype)
        return array.view(real.newbyteorder("|") if real.names else real)
    return array


@lru_cache(1024)
def _with_real_types(dtype: Dtype) -> Dtype:
    return _map_foreign(dtype, _real_type)


def _real_type(name: str, size: int) -> Dtype:
    with contextlib.suppress(ImportError, AttributeError, TypeError):
        real: Dtype = np.dtype(getattr(importlib.import_module("ml_dtypes"), name))
        if real.isbuiltin == 2 and real.itemsize == size:
            return real
    return _stand_in(name, size)


def raw(array: Array) -> Array:
    """The bytes in C order, as one contiguous row: a view if they already lie so."""
    return array.ravel().view(_BYTE) if array.nbytes else EMPTY


def write_raw(array: Array, target: memoryview) -> None:
    """Write `raw(array)` to `target`, with no copy in between for an array of numbers."""
    if array.flags.c_contiguous or array.dtype.kind == "V":
        target[:] = raw(array).data
    else:
        np.ndarray(array.shape, array.dtype, target)[...] = array


def fill(target: Array, data: memoryview) -> None:
    """The inverse of `raw`."""
    if target.flags.c_contiguous:
        copy_bytes(raw(target).data, data)
    elif data:
        target[...] = np.ndarray(target.shape, target.dtype, data)


class Layout(NamedTuple):
    """What a receiver must be told to make room for an array."""

    dtype: Dtype
    shape: Shape

    @classmethod
    def of(cls, array: Array) -> "Layout":
        return cls(portable(array.dtype), array.shape)

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)}{list(self.shape)}"

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    def allocate(self) -> Array:
        return np.ndarray(self.shape, self.dtype)  # `np.empty` would widen strings of length 0

    def encode(self) -> bytes:
        return _encode(self)

    @staticmethod
    def decode(data: bytes) -> "Layout":
        return _decode(data)


@lru_cache(1024)
def _encode(layout: Layout) -> bytes:
    if math.prod(filter(None, layout.shape)) > sys.maxsize or layout.nbytes > _ADDRESS_SPACE:
        raise ValueError(f"no rank can hold an array of {layout}")
    data: bytes = msgpack.packb((_describe(portable(layout.dtype)), layout.shape))
    return data


@lru_cache(1024)
def _decode(data: bytes) -> Layout:
    try:
        if len(data) > limits.DTYPE:
            raise ValueError(f"it takes {len(data)} bytes; the limit is {limits.DTYPE}")
        description, shape = msgpack.unpackb(data, use_list=False)
        dtype = _restore(description)
        if dtype.hasobject or dtype.subdtype or not all(type(n) is int and n >= 0 for n in shape):
            raise ValueError("it is not the layout of plain memory")
        np.broadcast_to(np.False_, shape)  # refuses too many elements or dimensions
        return Layout(dtype, tuple(shape))
    except Exception as error:  # numpy's dtype parser raises many kinds, warnings included
        raise ProtocolError(f"an array's description cannot be read: {error}") from None


def _describe(dtype: Dtype) -> Any:
    if dtype.subdtype:
        return _describe(dtype.base), dtype.shape
    return dtype.str if dtype.names is None else _fields(dtype, _describe)


def _restore(description: Any) -> Dtype:
    match description:
        case str():
            pass
        case (base, shape):
            description = _restore(base), shape
        case {"formats": formats}:
            description = description | {"formats": list(map(_restore, formats))}
        case _:
            raise ValueError("it is not a dtype")
    dtype: Dtype = np.dtype(description)
    return dtype
