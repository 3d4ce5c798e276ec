"""The handle that torch gets for every call."""

import math
import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ringcomm.engine.background import Flight
from ringcomm.errors import CollectiveTimeoutError, name_ranks
from ringcomm.support.system import monotonic
from ringcomm.torch import private
from ringcomm.torch.errors import translate

_making_future = threading.Lock()


@private.uncompiled
class Work(dist.Work):
    """Ends when all its flights have. A call that blocked has none."""

    _future: "torch.futures.Future[list[torch.Tensor]] | None" = None
    sender = -1
    """Of the message, once a receive has ended."""

    def __init__(self, outputs: list[torch.Tensor], flights: Sequence[Flight] = ()) -> None:
        super().__init__()
        self.outputs, self.flights = outputs, flights

    def wait(self, timeout: timedelta | None = None) -> bool:
        """If `timeout` passes first, this raises, but the call goes on."""
        if not self.flights:
            return True
        seconds = timeout.total_seconds() if timeout else 0
        until = monotonic() + seconds if seconds > 0 else math.inf
        with private.profiled("wait", []):
            for flight in self.flights:
                if not flight.join(until):
                    raise translate(_overdue(flight, seconds))
        if error := self.exception():
            raise error
        return True

    def is_completed(self) -> bool:
        return all(flight.join(0) for flight in self.flights)

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return next((translate(flight.error) for flight in self.flights if flight.error), None)

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self.outputs

    def _source_rank(self) -> int:
        self.wait()
        return int(self.flights[0].value) if self.flights else self.sender

    source_rank = _source_rank

    def get_future(self) -> Any:
        # DDP takes the value of a future on which `set_exception` was called for a list of tensors,
        # and crashes. Only a future whose callback raised is seen by C++ to have failed.
        with _making_future:
            if self._future is not None:
                return self._future
            ended: torch.futures.Future[Any] = torch.futures.Future(devices=_gpus(self.outputs))
            self._future = ended.then(_outcome)
        _finish(ended, self.outputs, self.flights, 0)
        return self._future


def _finish(ended: Any, outputs: list[torch.Tensor], flights: Sequence[Flight], done: int) -> None:
    """Give `ended` the outputs, or the first error, once the flights from `done` on have ended."""
    if done < len(flights):
        flights[done].when_done(lambda: _finish(ended, outputs, flights, done + 1))
    else:
        ended.set_result(next((translate(f.error) for f in flights if f.error), outputs))


def _outcome(ended: Any) -> Any:
    if isinstance(value := ended.value(), BaseException):
        raise value
    return value


def _gpus(tensors: list[torch.Tensor]) -> list[Any]:
    return list({tensor.device for tensor in tensors if tensor.is_cuda})


def _overdue(flight: Flight, seconds: float) -> CollectiveTimeoutError:
    with flight.call.engine.lock:
        ranks = flight.call.awaited()
    whom = name_ranks(ranks) if ranks else "the other ranks"
    text = f"Timed out after {seconds:g} s waiting for {whom} in {flight.call.describe()}"
    return CollectiveTimeoutError(text, ranks=ranks)
