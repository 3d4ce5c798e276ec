"""`Status`, and the `Wait`, `Test` and `Cancel` families."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from ringcomm import engine
from ringcomm.mpi.constants import ANY_SOURCE, ANY_TAG, ERR_REQUEST, PROC_NULL, SUCCESS, UNDEFINED
from ringcomm.mpi.datatypes import BYTE, Datatype
from ringcomm.mpi.errors import MPIError, lacking
from ringcomm.mpi.handles import Handle

Started = engine.Request[Any]


def _accessors(name: str) -> tuple[Callable[..., Any], Callable[..., None]]:
    return lambda self: getattr(self, name), lambda self, value: setattr(self, name, value)


class Status:
    source, tag, error, cancelled = ANY_SOURCE, ANY_TAG, SUCCESS, False
    count = 0
    """In bytes."""

    def __init__(self, status: "Status | None" = None) -> None:
        if status is not None:
            vars(self).update(vars(status))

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

    def _describe(self, found: engine.Status | None, first: int = 0) -> None:
        """`first` is the engine's number for the communicator's rank 0."""
        self.cancelled = False
        if found is None:
            self.source, self.tag, self.count = ANY_SOURCE, ANY_TAG, 0
        else:
            self.source, self.tag, self.count = found.src - first, found.tag, found.nbytes


class NoProc(engine.Request[Any]):
    """A message to or from `PROC_NULL`, or any other call that is over at once."""

    ended = True
    status = engine.Status(PROC_NULL, ANY_TAG, False, 0)

    def __init__(self) -> None:
        pass

    def complete(self, *_: Any, **__: Any) -> Any:
        return None

    def start(self, *_: Any, **__: Any) -> Self:
        return self


def report(started: Started, status: Status) -> None:
    status._describe(started.status, getattr(started, "first", 0))
    status.cancelled = started.cancelled()


Requests, Statuses = Sequence["Request"], list[Status] | None


@lacking("Get_status_any Get_status_some get_status_any get_status_some")
class Request(Handle[Any]):
    """The lower-case methods also return the objects that were received."""

    _ERROR = ERR_REQUEST
    _send: Started | None = None
    """The other half of an `Isendrecv`."""

    @property
    def _active(self) -> Started | None:
        return self._state

    def _retire(self) -> None:
        self._state = self._send = None

    def _pending(self) -> Started | None:
        if (started := self._active) and not started.ended:
            return started
        return self._send if self._send and not self._send.ended else None

    def wait(self, status: Status | None = None) -> Any:
        if (started := self._active) is None:
            return None if status is None else status._describe(None)
        try:
            value = None if started.cancelled() else started.wait()
            if self._send:
                self._send.wait()
        finally:
            if started.ended:
                self._retire()
        if status is not None:
            report(started, status)
        return value if getattr(started, "is_object", False) else None

    def Wait(self, status: Status | None = None) -> bool:
        self.wait(status)
        return True

    def Get_status(self, status: Status | None = None) -> bool:
        if (pending := self._pending()) and not (pending.done() and not self._pending()):
            return False
        if status is not None:
            report(started, status) if (started := self._active) else status._describe(None)
        return True

    def test(self, status: Status | None = None) -> tuple[bool, Any]:
        return (True, self.wait(status)) if self.Get_status() else (False, None)

    def Test(self, status: Status | None = None) -> bool:
        return self.test(status)[0]

    def Cancel(self) -> None:
        """A send is never cancelled: it ends as it would have."""
        if (started := self._active) and not started.ended:
            started.cancel()

    get_status, cancel = Get_status, Cancel

    @classmethod
    def waitall(cls, requests: Requests, statuses: Statuses = None) -> list[Any]:
        if statuses is None:
            return [each.wait() for each in requests]
        if isinstance(statuses, list):
            statuses += [Status() for _ in range(len(statuses), len(requests))]
        return [each.wait(statuses[n]) for n, each in enumerate(requests)]

    @classmethod
    def testall(cls, requests: Requests, statuses: Statuses = None) -> tuple[bool, Any]:
        if all(each.Get_status() for each in requests):
            return True, cls.waitall(requests, statuses)
        return False, None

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

    @classmethod
    def Testall(cls, requests: Requests, statuses: Statuses = None) -> bool:
        return cls.testall(requests, statuses)[0]

    @classmethod
    def Waitany(cls, requests: Requests, status: Status | None = None) -> int:
        return cls.waitany(requests, status)[0]

    @classmethod
    def Testany(cls, requests: Requests, status: Status | None = None) -> tuple[int, bool]:
        return cls.testany(requests, status)[:2]

    @classmethod
    def Waitsome(cls, requests: Requests, statuses: Statuses = None) -> Any:
        return cls.waitsome(requests, statuses)[0]

    @classmethod
    def Testsome(cls, requests: Requests, statuses: Statuses = None) -> Any:
        return cls.testsome(requests, statuses)[0]

    @classmethod
    def Get_status_all(cls, requests: Requests, statuses: Statuses = None) -> bool:
        if statuses is not None:
            statuses += [Status() for _ in range(len(statuses), len(requests))]
        return all(each.Get_status(statuses and statuses[n]) for n, each in enumerate(requests))  # type: ignore[arg-type]

    get_status_all = Get_status_all


def _ready(requests: Requests, block: bool) -> list[int] | None:
    """The places of the requests that have ended, or `None` if none is active."""
    has_polled = False
    while True:
        active = {n: each._pending() for n, each in enumerate(requests) if each._active}
        if not active:
            return None
        ready = [n for n, pending in active.items() if not pending]
        if ready or (has_polled and not block):
            return ready
        waiting = [pending for pending in active.values() if pending]
        engine.wait_any(waiting) if block else waiting[0].done()
        has_polled = True


class Prequest(Request):
    """Its state is a function that starts the call anew."""

    _started: Started | None = None

    @property
    def _active(self) -> Started | None:
        return self._started if self else None

    def _retire(self) -> None:
        self._started = None

    def Start(self) -> None:
        if self._started:
            raise MPIError(ERR_REQUEST, "this request has been started, and not yet waited for")
        self._started = self._open()._state

    @classmethod
    def Startall(cls, requests: Sequence["Prequest"]) -> None:
        for each in requests:
            each.Start()


@lacking("Start")
class Grequest(Request):
    pass


Request._predefine("REQUEST_NULL")
