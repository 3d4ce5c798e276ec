"""`Status`, and the `Wait`, `Test` and `Cancel` families."""

from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter
from typing import Any, Self

from ringcomm import engine
from ringcomm.errors import AbortedError
from ringcomm.mpi.constants import ANY_SOURCE, ANY_TAG, ERR_REQUEST, PROC_NULL, SUCCESS, UNDEFINED
from ringcomm.mpi.datatypes import BYTE, Datatype
from ringcomm.mpi.handles import Handle, MPIError, constant, lacking

Started = engine.Request[Any]
Requests = Sequence["Request"]
Statuses = list["Status"] | None
_EMPTY = ANY_SOURCE, ANY_TAG, False, 0


def _accessors(name: str) -> tuple[Callable[..., Any], Callable[..., None]]:
    return lambda self: getattr(self, name), lambda self, value: setattr(self, name, value)


@lacking("f2py py2f tomemory")
class Status:
    source, tag, error, cancelled = ANY_SOURCE, ANY_TAG, SUCCESS, False
    count = 0  # in bytes

    def __init__(self, status: "Status | None" = None) -> None:
        vars(self).update(() if status is None else vars(status))

    Get_source, Set_source = _accessors("source")
    Get_tag, Set_tag = _accessors("tag")
    Get_error, Set_error = _accessors("error")
    Is_cancelled, Set_cancelled = _accessors("cancelled")

    def Get_count(self, datatype: Datatype = BYTE) -> int:
        count, rest = divmod(self.count, datatype.size or 1)
        return UNDEFINED if rest else int(count)

    def Get_elements(self, datatype: Datatype) -> int:
        count, rest = divmod(self.count * datatype._open.elements, datatype.size or 1)
        return UNDEFINED if rest else int(count)

    def Set_elements(self, datatype: Datatype, count: int) -> None:
        self.count = count * datatype.size // datatype._open.elements

    def _describe(self, request: Any, found: engine.Status | None = None) -> None:
        """With no `request`, this becomes the empty status."""
        self.cancelled = bool(request and request.cancelled())
        source, self.tag, _, self.count = found or (request and request.status) or _EMPTY
        self.source = source if source < 0 else source - getattr(request, "first", 0)


class NoProc(engine.Request[Any]):
    """A message to or from `PROC_NULL`, or any other call that is over at once."""

    ended, status = True, engine.Status(PROC_NULL, ANY_TAG, False, 0)
    __init__ = complete = constant(None)

    def start(self, *_: Any, **__: Any) -> Self:
        return self


def _without_objects(name: str, pick: Callable[[Any], Any]) -> Any:
    """The upper-case twin of a class method."""
    return classmethod(lambda cls, *args, **kwargs: pick(getattr(cls, name)(*args, **kwargs)))


@lacking("""Get_status_all Get_status_any Get_status_some
    get_status_all get_status_any get_status_some""")
class Request(Handle[Any]):
    """The lower-case methods also return the objects that were received."""

    _ERROR, _active = ERR_REQUEST, property(attrgetter("_state"))

    def wait(self, status: Status | None = None) -> Any:
        value = None
        if started := self._state:
            try:
                value = started.wait()
            except AbortedError:
                if not started.cancelled():
                    raise
            finally:
                self._state = None if started.ended else started
        if status is not None:
            status._describe(started)
        return value if getattr(started, "is_object", False) else None

    def Wait(self, status: Status | None = None) -> bool:
        self.wait(status)
        return True

    def Get_status(self, status: Status | None = None) -> bool:
        if (started := self._active) and not started.done():
            return False
        if started and not started.fault:
            started.exception()  # which puts what has come as a copy into the user's buffer
        if status is not None:
            status._describe(started)
        return True

    def test(self, status: Status | None = None) -> tuple[bool, Any]:
        return (True, self.wait(status)) if self.Get_status() else (False, None)

    def Test(self, status: Status | None = None) -> bool:
        return self.test(status)[0]

    def Cancel(self) -> None:
        """A send is never cancelled: it ends as it would have."""
        if (started := self._active) and not started.ended:
            started.cancel()

    def Free(self) -> None:
        if (started := self._active) and started.finish:
            started.when_done(started.exception)
        super().Free()

    get_status, cancel = Get_status, Cancel

    @classmethod
    def waitall(cls, requests: Requests, statuses: Statuses = None) -> list[Any]:
        if statuses is None:
            return [each.wait() for each in requests]
        if isinstance(statuses, list):
            statuses += [Status() for _ in range(len(statuses), len(requests))]
        given = iter(statuses)
        return [each.wait(next(given, None)) for each in requests]

    @classmethod
    def testall(cls, requests: Requests, statuses: Statuses = None) -> tuple[bool, Any]:
        are_done = all(each.Get_status() for each in requests)
        return are_done, cls.waitall(requests, statuses) if are_done else None

    @classmethod
    def waitany(cls, requests: Requests, status: Status | None = None) -> tuple[int, Any]:
        if (ready := _ready(requests, block=True)) is None:
            return UNDEFINED, Request().wait(status)
        return ready[0], requests[ready[0]].wait(status)

    @classmethod
    def testany(cls, requests: Requests, status: Status | None = None) -> tuple[int, bool, Any]:
        if _ready(requests, block=False) == []:
            return UNDEFINED, False, None
        index, value = cls.waitany(requests, status)
        return index, True, value

    @classmethod
    def waitsome(cls, requests: Requests, statuses: Statuses = None) -> tuple[Any, Any]:
        if (ready := _ready(requests, block=True)) is None:
            return None, None
        return ready, cls.waitall([requests[index] for index in ready], statuses)

    @classmethod
    def testsome(cls, requests: Requests, statuses: Statuses = None) -> tuple[Any, Any]:
        return ([], []) if _ready(requests, block=False) == [] else cls.waitsome(requests, statuses)

    @classmethod
    def Waitall(cls, requests: Requests, statuses: Statuses = None) -> bool:
        cls.waitall(requests, statuses)
        return True

    Testall = _without_objects("testall", itemgetter(0))
    Waitany = _without_objects("waitany", itemgetter(0))
    Testany = _without_objects("testany", itemgetter(0, 1))
    Waitsome = _without_objects("waitsome", itemgetter(0))
    Testsome = _without_objects("testsome", itemgetter(0))


def _ready(requests: Requests, block: bool) -> list[int] | None:
    """The places of the requests that have ended, or `None` if none is active."""
    if not (active := {n: each._active for n, each in enumerate(requests) if each._active}):
        return None
    if not any(each.ended for each in active.values()):
        engine.wait_any(active.values()) if block else active[min(active)].done()
    return [n for n, each in active.items() if each.ended]


@lacking("Parrived Pready Pready_list Pready_range")
class Prequest(Request):
    """Its state is a function that starts the call anew."""

    _latest, _active = Request(), property(attrgetter("_latest._state"))

    def wait(self, status: Status | None = None) -> Any:
        return self._latest.wait(status)

    def Start(self) -> None:
        if self._active:
            raise MPIError(ERR_REQUEST, "this request has been started, and not yet waited for")
        self._latest = self._open()

    @classmethod
    def Startall(cls, requests: Sequence["Prequest"]) -> None:
        for each in requests:
            each.Start()


Grequest = lacking("Start")(type("Grequest", (Request,), {}))
Request._predefine("REQUEST_NULL")
