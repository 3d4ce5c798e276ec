"""Seeing any buffer as a flat numpy array over the same memory."""

import ctypes
import math
import os
import struct
from enum import Enum
from typing import Any

import numpy as np

from ringcomm.support import arrays, memory
from ringcomm.support.arrays import EMPTY, Array

Marker = Enum("Marker", ["BOTTOM", "IN_PLACE"])
BOTTOM, IN_PLACE = Marker.BOTTOM, Marker.IN_PLACE
_DL_TENSOR = struct.Struct("PiiiBBHPPQ")
_open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def flat(x: Any) -> Array:
    """The items of `x` in the order in which they lie."""
    array: Array = x if isinstance(x, np.ndarray) else EMPTY if x is None else _adapt(x)
    if not array.flags.forc:
        raise ValueError("the array is not contiguous: pass a copy, or a derived datatype")
    if array.dtype.hasobject:
        raise ValueError("an array of objects is no buffer: use the call with a lower-case name")
    return np.asarray(array).ravel("K")


def _adapt(x: Any) -> Array:
    if arrays.is_tensor(x):
        return arrays.view(x)
    try:
        return np.asarray(memoryview(x))
    except TypeError:
        if hasattr(x, "__cuda_array_interface__"):
            return _mapped_to_host(x)
        if not hasattr(x, "__dlpack__"):
            text = f"expected a buffer, not {type(x).__name__}: the lower-case calls take objects"
            raise TypeError(text) from None
    return _from_dlpack(x)


def _from_dlpack(x: Any) -> Array:
    """numpy's own function takes no long double, and makes the result read-only."""
    head = ctypes.string_at(_open_capsule(capsule := x.__dlpack__(), b"dltensor"), _DL_TENSOR.size)
    address, device, _, ndim, code, bits, lanes, *lists, offset = _DL_TENSOR.unpack(head)
    if device != 1 or code > 6:
        raise TypeError(f"this {type(x).__name__} is not an array of numbers in host memory")
    shape, steps = (at_address(at, 8 * ndim * bool(at)).view(np.int64) for at in lists)
    dtype = np.dtype(f"{'iuf??cb'[5 if lanes == 2 else code]}{bits * lanes // 8}")
    row = at_address(address + offset, int(shape.prod()) * dtype.itemsize, capsule)
    return np.ndarray(shape.tolist(), dtype, row, 0, (steps * dtype.itemsize).tolist() or None)


def _mapped_to_host(x: Any) -> Array:
    """A GPU array whose memory the CPU can read too, as it can pinned or managed memory."""
    interface, byte = x.__cuda_array_interface__, ctypes.c_char()
    (address, readonly), dtype = interface["data"], np.dtype(interface["typestr"])
    nbytes, probe = math.prod(interface["shape"]) * dtype.itemsize, ctypes.addressof(byte)
    if nbytes and not (
        memory.HAS_MEMFD and memory.read_process(os.getpid(), [(probe, address, 1)])
    ):
        raise TypeError(f"this {type(x).__name__} is on a GPU: copy it to the host first")
    row = at_address(address, nbytes, x)
    row.flags.writeable = not readonly
    return np.ndarray(interface["shape"], dtype, row, 0, interface.get("strides"))


def at_address(address: int, nbytes: int, owner: object = None) -> Array:
    if not nbytes:
        return np.empty(0, np.uint8)
    there: Any = (ctypes.c_char * nbytes).from_address(address)
    there.owner = owner
    return np.frombuffer(there, np.uint8)


def Get_address(location: Any) -> int:
    return 0 if location is BOTTOM else int(flat(location).ctypes.data)


class buffer(np.ndarray[Any, Any]):
    """Bytes, whoever owns them. It is an array because Python 3.11 lets no other class be one."""

    def __new__(cls, buf: Any = None) -> "buffer":
        return flat(buf).view(np.uint8).view(cls)

    @staticmethod
    def allocate(nbytes: int, clear: bool = False) -> "buffer":
        return np.zeros(nbytes, np.uint8).view(buffer)

    @staticmethod
    def frombuffer(obj: Any, readonly: bool = False) -> "buffer":
        return buffer(obj).toreadonly() if readonly else buffer(obj)

    @staticmethod
    def fromaddress(address: int, nbytes: int, readonly: bool = False) -> "buffer":
        return buffer.frombuffer(at_address(address, nbytes), readonly)

    def toreadonly(self) -> "buffer":
        return buffer(self.data.toreadonly())

    def cast(self, *args: Any) -> Any:
        return self.data.cast(*args)

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, value if isinstance(value, int) else buffer(value))

    def __bool__(self) -> bool:
        return bool(self.size)

    address, readonly = property(Get_address), property(lambda self: not self.flags.writeable)
    format = "B"
