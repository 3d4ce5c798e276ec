"""A stand-in for mpi4py 4's `MPI` module, with its names and meanings. See docs/mpi.md."""

import operator
import socket
import sys
import threading
import time
from typing import Any

from ringcomm.mpi import communicators, constants, datatypes, handles, job
from ringcomm.mpi.buffers import BOTTOM, IN_PLACE, Get_address, buffer
from ringcomm.mpi.communicators import Cartcomm, Comm, Compute_dims, Intercomm, Intracomm
from ringcomm.mpi.constants import *
from ringcomm.mpi.datatypes import _typealign, _typecode, _typedict
from ringcomm.mpi.groups import Group
from ringcomm.mpi.handles import File, Get_error_string, Info, Session, constant
from ringcomm.mpi.handles import MPIError as Exception
from ringcomm.mpi.messages import Message
from ringcomm.mpi.ops import Op
from ringcomm.mpi.pickling import Pickle, pickle
from ringcomm.mpi.requests import Grequest, Prequest, Request, Status
from ringcomm.mpi.startup.sitecustomize import replace_mpi4py
from ringcomm.mpi.windows import Win

globals().update(handles.PREDEFINED)
_comm_lock = communicators._comm_lock
_commctx_intra, _commctx_inter = communicators._commctx_intra, communicators._commctx_inter
Graphcomm, Distgraphcomm = (type(name, (Intracomm,), {}) for name in ("Graphcomm", "Distgraphcomm"))
INFO_NULL, INFO_ENV, ERRORS_RETURN, ERRORS_ABORT, ERRORS_ARE_FATAL = Info(), Info(), 0, 1, 2
Wtime, Wtick = time.perf_counter, constant(time.get_clock_info("perf_counter").resolution)
Get_processor_name, Aint_add, Aint_diff = socket.gethostname, operator.add, operator.sub
Get_version, Query_thread = constant((3, 1)), constant(constants.THREAD_MULTIPLE)
get_vendor, Get_library_version = constant(("ringcomm", (0, 1, 0))), constant("ringcomm")
Is_thread_main = lambda: threading.current_thread() is threading.main_thread()  # noqa: E731
Is_finalized, Alloc_mem = lambda: job.is_finalized, lambda size, info=None: buffer.allocate(size)
Get_error_class, Errhandler, FILE_NULL, ERRHANDLER_NULL = int, int, None, None
_addressof = _handleof = _sizeof = handles.refuse_c
# Memory is freed once it is dropped, buffered sends make copies, and a failed rank ends the job.
Free_mem = Attach_buffer = Detach_buffer = Pcontrol = _set_abort_status = constant(None)


def Init_thread(required: int = constants.THREAD_MULTIPLE) -> int:
    job.world()
    return constants.THREAD_MULTIPLE


def Is_initialized() -> bool:
    """True from the start, unless `mpi4py.rc.initialize` is false."""
    return bool(job.group or getattr(sys.modules.get("mpi4py.rc"), "initialize", True))


def Finalize() -> None:
    job.world()  # the other ranks wait for this one to join
    for keyval in reversed([*communicators.COMM_SELF._open.attributes]):
        communicators.COMM_SELF.Delete_attr(keyval)
    job.leave()


def __getattr__(name: str) -> Any:
    """An extension that uses mpi4py's C interface asks for one of these two as it loads.

    Python's import machinery is then the nearest frame. Compiled code would take our classes for C
    structures.
    """
    if name == "Datatype" and sys._getframe(1).f_code.co_name != "_call_with_frames_removed":
        return datatypes.Datatype
    refuse = handles.refuse_c if name in ("Datatype", "__pyx_capi__") else handles.missing(name)
    is_function = name[:1].isupper() and name[1:].islower() and "_" in name  # such as `Open_port`
    return refuse if is_function else refuse()


Init, Topocomm, memory = Init_thread, Cartcomm, buffer
BottomType = InPlaceType = type(BOTTOM)
