"""The handle that torch gets for every call."""

import contextlib
import math
import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ringcomm.engine import Request, blame
from ringcomm.support.signals import WARNINGS, held
from ringcomm.support.system import monotonic
from ringcomm.torch import private
from ringcomm.torch.errors import translate

_making_future = threading.Lock()


@private.uncompiled
class Work(dist.Work):
    """Ends when all its requests have. A collective that blocked has none."""

    _future: "torch.futures.Future[list[torch.Tensor]] | None" = None
    _ended: Any = None
    """What `_future` follows from, until it has been given the outcome."""
    typed = False
    """Whether C++ insists that the future's value is of the type of a list of tensors."""

    def __init__(self, outputs: list[torch.Tensor], calls: Sequence[Request[Any]] = ()) -> None:
        super().__init__()
        self.outputs, self.calls = outputs, calls

    def wait(self, timeout: timedelta | None = None) -> bool:
        """If `timeout` passes first, this raises, but the call goes on."""
        for each in self.calls:
            if not each.ended or each.fault or private.is_profiling():
                self._join(timeout.total_seconds() if timeout else 0)
            if (each.fault or each.finish) and (error := each.exception()):
                self._settle()
                raise translate(error, each.context.label)
        self._settle()
        return True

    def _join(self, seconds: float) -> None:
        until = monotonic() + seconds if seconds > 0 else math.inf
        if until == math.inf:
            self._start_timeouts()
        with private.profiled("wait", []) if private.is_profiling() else contextlib.nullcontext():
            for each in self.calls:
                if not _join(each, until):
                    raise translate(blame([each], seconds).error(), each.context.label)

    def _start_timeouts(self) -> None:
        for each in self.calls:
            each.expire_in(each.context.timeout)

    def is_completed(self) -> bool:
        return all(each.done() for each in self.calls)

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        for each in self.calls:
            if each.ended and (error := each.exception()):
                return translate(error, each.context.label)
        return None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self.outputs

    def _source_rank(self) -> int:
        self.wait()
        return status.src if self.calls and (status := self.calls[0].status) else -1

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
            self._ended = ended
        self._start_timeouts()
        for each in [each for each in self.calls if not each.ended]:
            each.when_done(self._settle)
        self._settle()
        return self._future

    def _settle(self) -> None:
        """Once all calls have ended, give the future the outputs or the first error."""
        if self._ended and all(each.ended for each in self.calls):
            with _making_future:
                ended, self._ended = self._ended, None
            if ended:
                with _on_gpu_of(self.outputs):  # callbacks get the device of the completing thread
                    ended.set_result(self.exception() or self.outputs)


@private.uncompiled
class _Ended(Work):
    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


ENDED = _Ended([])
"""For a blocking function of `torch.distributed`, which only calls `wait` on its work."""


def _join(each: Request[Any], until: float) -> bool:
    if each.ended or each.partner is not None:
        return each.ended or each.join(until)
    return held(each.join, until, numbers=WARNINGS)


def _outcome(ended: Any) -> Any:
    if isinstance(value := ended.value(), BaseException):
        raise value
    return value


def _gpus(tensors: list[torch.Tensor]) -> list[Any]:
    return list({tensor.device for tensor in tensors if tensor.is_cuda})


def _on_gpu_of(tensors: list[torch.Tensor]) -> contextlib.AbstractContextManager[Any]:
    gpu = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
    return contextlib.nullcontext() if gpu is None else torch.cuda.device(gpu)
