"""The handle that torch gets for every call."""

import math
import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ringcomm.engine import BackgroundCall
from ringcomm.support.signals import hold_warnings
from ringcomm.support.system import monotonic
from ringcomm.torch import private
from ringcomm.torch.errors import translate

_making_future = threading.Lock()


@private.uncompiled
class Work(dist.Work):
    """Ends when all its background calls have. A call that blocked has none."""

    _future: "torch.futures.Future[list[torch.Tensor]] | None" = None
    typed = False
    """Whether C++ insists that the future's value is of the type of a list of tensors."""
    sender = -1
    """The rank that sent the message, once a blocking receive has ended."""

    def __init__(self, outputs: list[torch.Tensor], calls: Sequence[BackgroundCall] = ()) -> None:
        super().__init__()
        self.outputs, self.calls = outputs, calls

    def wait(self, timeout: timedelta | None = None) -> bool:
        """If `timeout` passes first, this raises, but the call goes on."""
        for each in self.calls:
            if not each.done or each.error or private.is_profiling():
                self._join(timeout.total_seconds() if timeout else 0)
            if each.error:
                raise translate(each.error)
        return True

    def _join(self, seconds: float) -> None:
        until = monotonic() + seconds if seconds > 0 else math.inf
        if until == math.inf:
            self._start_timeouts()
        with private.profiled("wait", []):
            for each in self.calls:
                if not _join(each, until) and each.call:
                    raise translate(each.call.timed_out(seconds))

    def _start_timeouts(self) -> None:
        for each in self.calls:
            each.expire_in(each.comm.timeout)

    def is_completed(self) -> bool:
        return all(_join(call, 0) for call in self.calls)

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return next((translate(call.error) for call in self.calls if call.error), None)

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self.outputs

    def _source_rank(self) -> int:
        self.wait()
        return int(self.calls[0].value) if self.calls else self.sender

    source_rank = _source_rank

    def get_future(self) -> Any:
        # DDP takes the value of a future on which `set_exception` was called for a list of tensors,
        # and crashes. Only a future whose callback raised is seen by C++ to have failed.
        with _making_future:
            if self._future is not None:
                return self._future
            ended: torch.futures.Future[Any] = torch.futures.Future(devices=_gpus(self.outputs))
            self._future = ended.then(_outcome)
            if self.typed:
                self._future = private.typed_future(self._future, self.outputs)
        self._start_timeouts()
        _finish(ended, self.outputs, self.calls, 0)
        return self._future


def _join(each: BackgroundCall, until: float) -> bool:
    is_message = each.call and each.call.partner is not None
    return each.join(until) if is_message else hold_warnings(each.join, until)


def _finish(
    ended: Any, outputs: list[torch.Tensor], calls: Sequence[BackgroundCall], done: int
) -> None:
    """Give `ended` the outputs, or the first error, once the calls from `done` on have ended."""
    if done < len(calls):
        calls[done].when_done(lambda: _finish(ended, outputs, calls, done + 1))
    else:
        ended.set_result(next((translate(c.error) for c in calls if c.error), outputs))


def _outcome(ended: Any) -> Any:
    if isinstance(value := ended.value(), BaseException):
        raise value
    return value


def _gpus(tensors: list[torch.Tensor]) -> list[Any]:
    return list({tensor.device for tensor in tensors if tensor.is_cuda})
