"""A stand-in for mpi4py 4's `MPI` module, with its names and meanings. See docs/mpi.md."""

import operator
import sys
from typing import Any

from ringcomm.mpi import datatypes, errors, handles
from ringcomm.mpi.communicators import (
    Cartcomm,
    Comm,
    Intercomm,
    Intracomm,
    Topocomm,
    _comm_lock,
    _commctx_inter,
    _commctx_intra,
)
from ringcomm.mpi.constants import *
from ringcomm.mpi.datatypes import _typealign, _typecode, _typedict
from ringcomm.mpi.environment import *
from ringcomm.mpi.environment import _set_abort_status
from ringcomm.mpi.errors import Get_error_class, Get_error_string
from ringcomm.mpi.errors import MPIError as Exception
from ringcomm.mpi.groups import Group
from ringcomm.mpi.handles import Errhandler, File, Info, Session
from ringcomm.mpi.memory import BOTTOM, IN_PLACE, Get_address, buffer
from ringcomm.mpi.ops import Op
from ringcomm.mpi.pickling import Pickle, pickle
from ringcomm.mpi.receiving import Message
from ringcomm.mpi.requests import Grequest, Prequest, Request, Status
from ringcomm.mpi.startup.sitecustomize import replace_mpi4py
from ringcomm.mpi.windows import Win

globals().update(handles.PREDEFINED)
Aint_add, Aint_diff = operator.add, operator.sub
Graphcomm, Distgraphcomm = (type(name, (Topocomm,), {}) for name in ("Graphcomm", "Distgraphcomm"))
_addressof = _handleof = _sizeof = errors.refuse_c
_MISSING = """Open_port Close_port Publish_name Unpublish_name Lookup_name Register_datarep
    Add_error_class Add_error_code Add_error_string Flush_buffer Iflush_buffer Get_hw_resource_info"""
globals().update({name: errors.missing(name) for name in _MISSING.split()})


def __getattr__(name: str) -> Any:
    """An extension that uses mpi4py's C interface asks for one of these two as it loads.

    Python's import machinery is then the nearest frame. Compiled code would take our classes for C
    structures.
    """
    if name == "Datatype" and sys._getframe(1).f_code.co_name != "_call_with_frames_removed":
        return datatypes.Datatype
    if name in ("Datatype", "__pyx_capi__"):
        errors.refuse_c()
    raise AttributeError(f"ringcomm's stand-in for mpi4py does not have MPI.{name}")
