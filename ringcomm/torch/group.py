"""The process group that torch calls: one method for each of its calls, under torch's names."""

from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from ringcomm.engine.background import Flight
from ringcomm.engine.call import Call, Spec
from ringcomm.engine.faults import Fault
from ringcomm.engine.waiting import BLOCKING, Waiter, complete
from ringcomm.errors import DistributedError
from ringcomm.torch import moving, private, reducing
from ringcomm.torch.connection import Connection
from ringcomm.torch.errors import translate
from ringcomm.torch.reducing import SUM, Op
from ringcomm.torch.rows import Running
from ringcomm.torch.work import Work

Tensors = list[Tensor]
Operation = Callable[..., Running]
_MESSAGES = (moving.send, moving.recv)


def create(options: Any, backend_options: Any) -> "ProcessGroupRingcomm":
    """Make a group for torch. A subgroup of our default group needs no communication."""
    private.add_kernels()
    parent = dist.group.WORLD if dist.is_initialized() else None
    try:
        return ProcessGroupRingcomm(options, parent if options.global_ranks_in_group else None)
    except DistributedError as error:
        raise translate(error) from None


def _only(tensors: Tensor | Sequence[Tensor]) -> Tensor:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"a rank gives one tensor to this call, not {len(tensors)}")
    return tensors[0]


def _inner(lists: Sequence[Any]) -> Tensors:
    """torch wraps a list of tensors in another list, except in its short forms of a call."""
    return list(lists if not lists or isinstance(lists[0], Tensor) else lists[0])


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


class _TimedCall(Call):
    """A call that is given its timeout before it starts."""

    def collective(self, spec: Spec, key: str | None, timeout: float | None) -> Self:
        return super().collective(spec, key, self.timeout)


@private.uncompiled
class ProcessGroupRingcomm(dist.ProcessGroup):
    supports_splitting = supports_coalescing = False

    def __init__(self, options: Any, parent: object) -> None:
        rank, size, timeout = options.group_rank, options.group_size, options.timeout
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._owns_connection = not isinstance(parent, ProcessGroupRingcomm)
        if isinstance(parent, ProcessGroupRingcomm):
            self._connection: Connection = parent._connection
            members = options.global_ranks_in_group
        else:
            self._connection = Connection(options.store, rank, size, timeout.total_seconds())
            members = range(size)
        self._name, self._description, self._store = options.group_id, "", options.store
        self._group = self._connection.derive(members, options.group_id)
        self._context = self._group._open
        self._coalescing: list[Work] | None = None
        self._kept: deque[Work] = deque(maxlen=256)
        self.set_timeout(timeout)

    # Running a call

    def _run(
        self, name: str, outputs: Tensors, opts: Any, operation: Operation, *args: Any
    ) -> Work:
        """Block on this thread if `opts` says that the caller is about to wait anyway."""
        with private.profiled(name, outputs):
            if getattr(opts, "asyncOp", opts is not False):
                return self._track(Work(outputs, [self._fly(name, opts, operation, args, 3)]))
            work = Work(outputs)
            try:
                result = complete(operation(self._call(BLOCKING, opts, 2), *args))
            except DistributedError as error:
                raise translate(error) from None
        if operation is moving.recv:
            work.sender = result
        return work

    def _run_each(
        self, name: str, outputs: Tensors, opts: Any, operation: Operation, calls: list[Any]
    ) -> Work:
        """Several calls, all in flight at once."""
        flights = []
        with private.profiled(name, outputs):
            for args in calls:
                flights.append(self._fly(name, opts, operation, args, 3))
        return self._track(Work(outputs, flights))

    def _fly(self, name: str, opts: Any, operation: Operation, args: Any, depth: int) -> Flight:
        background = self._connection.background
        call = self._call(background, opts, depth)
        call.spec, call.key, call.partner = Spec(name), None, -1 if operation in _MESSAGES else None
        flight = Flight(background, call, operation(call, *args))
        if flight.error and not isinstance(flight.error, DistributedError):
            raise flight.error  # a bad argument, which is the caller's to hear of now
        return flight

    def _call(self, waiter: Waiter, opts: Any, depth: int) -> Call:
        """`depth` of this class's methods lie between this one and torch."""
        site = private.call_site(depth + 1)
        timeout = getattr(opts, "timeout", opts)
        if type(timeout) is not timedelta or timeout.days < 0:  # torch's "unset" is -1 ms
            return Call(self._context, waiter, site)
        call = _TimedCall(self._context, waiter, site)
        call.timeout = timeout.total_seconds()
        return call

    def _track(self, work: Work) -> Work:
        if self._coalescing is not None:
            self._coalescing.append(work)
        if work.flights and private.outlives_its_handle(work.flights[0].call.site):
            self._kept.append(work)
        return work

    # Reducing

    def allreduce(self, tensors: Any, opts: Any = None, *, op: Any = None) -> Work:  # type: ignore[override]
        tensor, given = _only(tensors), op if opts is None else opts
        op = SUM if given is None else Op.of(given)
        return self._run("all_reduce", [tensor], opts, reducing.all_reduce, tensor, op)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        op = SUM if opts is None else Op.of(opts)
        return self._run(
            "all_reduce_coalesced", tensors, opts, reducing.all_reduce_many, tensors, op
        )

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:  # type: ignore[override]
        tensor, given = _only(tensors), opts if hasattr(opts, "reduceOp") else op
        op = SUM if given is None else Op.of(given)
        return self._run("reduce", [tensor], opts, reducing.reduce, tensor, _root(opts), op)

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:  # type: ignore[override]
        output, op = _only(outputs), SUM if opts is None else Op.of(opts)
        arguments = output, _inner(inputs), op
        return self._run("reduce_scatter", [output], opts, reducing.reduce_scatter, *arguments)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        arguments = output, input, SUM if opts is None else Op.of(opts)
        return self._run(
            "reduce_scatter", [output], opts, reducing.reduce_scatter_single, *arguments
        )

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        op = SUM if opts is None else Op.of(opts)
        calls = [(*pair, op) for pair in zip(outputs, inputs, strict=True)]
        return self._run_each(
            "reduce_scatter", outputs, opts, reducing.reduce_scatter_single, calls
        )

    # Moving

    def broadcast(self, tensors: Any, opts: Any = None, *, root: int = 0) -> Work:  # type: ignore[override]
        tensor = _only(tensors)
        return self._run("broadcast", [tensor], opts, moving.broadcast, tensor, _root(opts or root))

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        tensors = _inner(outputs)
        return self._run("all_gather", tensors, opts, moving.gather, tensors, _only(inputs), None)

    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        if len(outputs) != self.size() or any(len(each) != len(inputs) for each in outputs):
            raise ValueError(f"the outputs must be {self.size()} lists of {len(inputs)} tensors")
        calls = [([each[n] for each in outputs], input, None) for n, input in enumerate(inputs)]
        tensors = [tensor for each in outputs for tensor in each]
        return self._run_each("all_gather", tensors, opts, moving.gather, calls)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._run("all_gather", [output], opts, moving.all_gather_single, output, input)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        calls = list(zip(outputs, inputs, strict=True))
        return self._run_each("all_gather", outputs, opts, moving.all_gather_single, calls)

    def gather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:  # type: ignore[override]
        tensors = _inner(outputs)
        return self._run(
            "gather", tensors, opts, moving.gather, tensors, _only(inputs), _root(opts)
        )

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:  # type: ignore[override]
        output, tensors = _only(outputs), _inner(inputs)
        return self._run("scatter", [output], opts, moving.scatter, output, tensors, _root(opts))

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._run("all_to_all", outputs, opts, moving.all_to_all, outputs, inputs)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, received: Any, sent: Any, opts: Any = None
    ) -> Work:
        arguments = output, input, list(received), list(sent)
        return self._run("all_to_all", [output], opts, moving.all_to_all_single, *arguments)

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> Work:  # type: ignore[override]
        return self._run("barrier", [], opts or timeout, moving.barrier)

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """A barrier with a timeout. As with any call, the error names all the missing ranks."""
        self._run("barrier", [], timeout, moving.barrier).wait()

    def send(self, tensors: Tensors, dst: int, tag: int = 0) -> Work:
        later = not private.waits_at_once()
        return self._run("send", tensors, later, moving.send, _only(tensors), dst, tag)

    def recv(self, tensors: Tensors, src: int, tag: int = 0) -> Work:
        later = not private.waits_at_once()
        return self._run("recv", tensors, later, moving.recv, _only(tensors), src, tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        later = not private.waits_at_once()
        return self._run("recv", tensors, later, moving.recv, _only(tensors), None, tag)

    # The names of torch 2.12 and before
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]
    allgather_into_tensor_coalesced = all_gather_single_coalesced  # type: ignore[assignment]
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced  # type: ignore[assignment]

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalescing = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._coalescing = self._coalescing or [], None
        outputs = [tensor for work in works for tensor in work.outputs]
        return Work(outputs, [flight for work in works for flight in work.flights])

    # Its life

    def set_timeout(self, timeout: timedelta) -> None:
        self._context.timeout = timeout.total_seconds()

    def abort(self) -> None:
        """Fail this group's calls, those in flight included, on every rank."""
        context = self._context
        text = f"{context.name(context.rank)} aborted the group"
        with context.engine.lock:
            context.fail(Fault("aborted", (context.rank,), text))
        self.shutdown()

    def shutdown(self) -> None:
        """Let the collectives in flight end, then leave. Safe to call twice."""
        self._store = None
        if self._owns_connection:
            self._connection.close()
        else:
            self._connection.drain(self._context)
            self._group.close()

    # What torch asks about it

    def getBackendName(self) -> str:
        return "ringcomm"

    def getGroupName(self) -> str:
        return str(self._name)

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    @property
    def gpu_route(self) -> str | None:
        """As `ringcomm.ProcessGroup.gpu_route`."""
        return self._group.gpu_route

    def get_group_store(self) -> Any:
        return self._store

    def _get_backend(self, device: torch.device) -> Any:
        return private.as_backend(self)

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(kind) for kind in ("cpu", "cuda")[: 1 + torch.cuda.is_available()]]
