"""The process group that torch calls: one method for each of its calls, under torch's names."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from datetime import timedelta
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from ringcomm.config import BackendConfig
from ringcomm.engine import ANY, FORKED, Request, Site
from ringcomm.errors import DistributedError
from ringcomm.support.signals import WARNINGS, held
from ringcomm.torch import data_movement, private, reducing, strict
from ringcomm.torch.dispatcher import Proxy, dispatched
from ringcomm.torch.errors import translate
from ringcomm.torch.flat import Startable
from ringcomm.torch.private import caller, is_profiling
from ringcomm.torch.properties import GroupProperties
from ringcomm.torch.reducing import ScaledOp
from ringcomm.torch.runtime import Runtime
from ringcomm.torch.store import JobStore
from ringcomm.torch.work import ENDED, Work

T = TypeVar("T")
Tensors = list[Tensor]
Preparer = Callable[..., Startable]
private.add_wrapper_file(__file__)


def _only(given: Sequence[T]) -> T:
    if len(given) != 1:
        raise ValueError(f"a rank gives a list of one to this call, not of {len(given)}")
    return given[0]


def _inner(lists: list[Tensors]) -> Tensors:
    """torch wraps a list of tensors in another list, which is empty on a rank that has none."""
    return list(_only(lists)) if lists else []


def _timeout(opts: Any) -> float | None:
    """The call's own, if its options have one. torch's "unset" is -1 ms."""
    timeout = opts.timeout
    return None if timeout is None or timeout.days < 0 else timeout.total_seconds()


@private.uncompiled
class ProcessGroupRingcomm(GroupProperties):
    _raw = False
    """Whether the calls that move data see only its bytes, so that ranks may differ in dtype."""
    _sends_wait = False
    """Whether a send ends only once a receive has matched it."""
    _stages_alone = False
    """Whether a job of one rank does without a GPU library, and so without threads and sockets."""

    def __init__(self, options: Any, parent: object) -> None:
        self._owns_runtime = not isinstance(parent, ProcessGroupRingcomm)
        if isinstance(parent, ProcessGroupRingcomm):
            self._runtime: Runtime = parent._runtime
            members = options.global_ranks_in_group
        else:
            self._runtime = self._join(options)
            members = range(self._runtime.job.world_size)
        self._group = self._runtime.derive(members, options.group_id)
        super().__init__(self._group.rank, self._group.world_size, options)
        self._comm = self._group._open
        self._comm.strict |= c10d.get_debug_level() == c10d.DebugLevel.DETAIL
        self._raw &= not self._comm.strict
        self._coalescing: list[Work] | None = None
        self._kept: deque[Work] = deque(maxlen=256)
        self.set_timeout(options.timeout)
        self.setGroupDesc("")

    def setGroupDesc(self, description: str) -> None:
        super().setGroupDesc(description)
        described = "" if description in ("", "undefined") else f" ({description})"
        self._comm.label = f"group {self._name!r}{described}"

    def _join(self, options: Any) -> Runtime:
        config = BackendConfig(timeout=options.timeout.total_seconds())
        interface, store = self._configure(config), private.innermost(options.store)
        if not isinstance(store, JobStore):
            return Runtime(config, options, interface, self._stages_alone)
        self._job_store = store  # torch keeps only its C++ half
        store.runtime = store.runtime or Runtime(config, None, interface, False)
        return store.runtime

    @staticmethod
    def _configure(config: BackendConfig) -> str | None:
        """Lets a subclass change `config`, and name a network interface to prefer."""
        return None

    @cached_property
    def _proxy(self) -> Proxy:
        return Proxy(self)

    # Running a call

    def _run(self, name: str, outputs: Tensors, opts: Any, prepare: Preparer, args: Any) -> Work:
        """Block on this thread if the caller is about to wait anyway."""
        site, by_function, blocks = caller(3)
        if span := is_profiling() and self._profiled(name, outputs, [args]):
            span.__enter__()
        try:
            call = self._prepare(prepare, args)
            if type(call) is tuple:
                timeout = _timeout(opts)
                if getattr(opts, "asyncOp", True):
                    return self._start(outputs, [call], timeout, site)
                held(call[0].complete, call, None, timeout, site, numbers=WARNINGS)
                return ENDED if by_function else Work(outputs)
            assert not isinstance(call, tuple)
            if not blocks:  # as on Gloo, the time of an `isend` or `irecv` runs from its `wait`
                return self._start(outputs, [call], math.inf, site)
            call.complete(site, None)
            return Work(outputs, [call]) if call.partner == ANY else ENDED
        except DistributedError as error:
            raise translate(error, self._comm.label) from None
        finally:
            if span:
                span.__exit__(None, None, None)

    def _run_each(
        self, name: str, outputs: Tensors, opts: Any, prepare: Preparer, calls: list[Any]
    ) -> Work:
        """Start several calls, which then run at the same time."""
        with self._profiled(name, outputs, calls) if is_profiling() else nullcontext():
            try:
                prepared = [self._prepare(prepare, args) for args in calls]
                return self._start(outputs, prepared, _timeout(opts), caller(3)[0])
            except DistributedError as error:
                raise translate(error, self._comm.label) from None

    def _profiled(self, name: str, outputs: Tensors, calls: list[Any]) -> Any:
        return private.profiled(name, outputs)

    def _prepare(self, prepare: Preparer, args: Any) -> Startable:
        if self._runtime.inherited:
            raise FORKED.error()
        call = prepare(self._group, *args)
        if self._comm.strict and not isinstance(call, Request):
            call = strict.signed(call, prepare, args)
        self._sequence_number += 1
        return call

    def _start(
        self, outputs: Tensors, calls: list[Startable], timeout: float | None, site: Site | None
    ) -> Work:
        requests, solo = [], self._runtime.solo
        for call in calls:
            if isinstance(call, Request):
                solo.keep_going() if solo else None
                requests.append(call.start(site, timeout))
            elif solo:  # there is nobody to wait for, and no thread to leave it to
                held(call[0].complete, call, None, timeout, site, numbers=WARNINGS)
            else:
                requests.append(held(call[0].detach, call, None, timeout, site, numbers=WARNINGS))
        work = Work(outputs, requests)
        if self._coalescing is not None:
            self._coalescing.append(work)
        if private.outlives_its_handle(site):
            self._kept.append(work)
        return work

    # Reducing

    @dispatched("allreduce")
    def allreduce(self, tensors: Tensors, opts: c10d.AllreduceOptions) -> Work:
        arguments = tensors, ScaledOp.of(opts)
        work = self._run("all_reduce", tensors, opts, reducing.all_reduce, arguments)
        if work is not ENDED and tensors[0].dtype is torch.float16:
            work.typed = not caller(2)[1]  # for DDP's built-in fp16 hook
        return work

    @dispatched("allreduce_coalesced")
    def allreduce_coalesced(self, tensors: Tensors, opts: c10d.AllreduceCoalescedOptions) -> Work:
        arguments = tensors, ScaledOp.of(opts)
        return self._run("all_reduce_coalesced", tensors, opts, reducing.all_reduce_many, arguments)

    @dispatched("reduce")
    def reduce(self, tensors: Tensors, opts: c10d.ReduceOptions) -> Work:
        arguments = _only(tensors), opts.rootRank, ScaledOp.of(opts)
        return self._run("reduce", tensors, opts, reducing.reduce, arguments)

    @dispatched("reduce_scatter")
    def reduce_scatter(
        self, outputs: Tensors, inputs: list[Tensors], opts: c10d.ReduceScatterOptions
    ) -> Work:
        arguments = _only(outputs), _inner(inputs), ScaledOp.of(opts)
        return self._run("reduce_scatter", outputs, opts, reducing.reduce_scatter, arguments)

    @dispatched("_reduce_scatter_base")
    def reduce_scatter_single(
        self, output: Tensor, input: Tensor, opts: c10d.ReduceScatterOptions
    ) -> Work:
        arguments = output, input, ScaledOp.of(opts)
        return self._run(
            "reduce_scatter", [output], opts, reducing.reduce_scatter_single, arguments
        )

    @dispatched("reduce_scatter_tensor_coalesced")
    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: c10d.ReduceScatterOptions
    ) -> Work:
        calls = [(*pair, ScaledOp.of(opts)) for pair in zip(outputs, inputs, strict=True)]
        return self._run_each(
            "reduce_scatter", outputs, opts, reducing.reduce_scatter_single, calls
        )

    # Moving data

    @dispatched("broadcast")
    def broadcast(self, tensors: Tensors, opts: c10d.BroadcastOptions) -> Work:
        arguments = tensors, opts.rootRank, opts.rootTensor, self._raw
        return self._run("broadcast", tensors, opts, data_movement.broadcast, arguments)

    @dispatched("allgather")
    def allgather(
        self, outputs: list[Tensors], inputs: Tensors, opts: c10d.AllgatherOptions
    ) -> Work:
        if len(inputs) == len(outputs) == 1:
            arguments: Any = outputs[0], inputs[0], None, self._raw
            return self._run("all_gather", outputs[0], opts, data_movement.gather, arguments)
        tensors = [tensor for each in outputs for tensor in each]
        return self._run(
            "all_gather", tensors, opts, data_movement.gather_several, (outputs, inputs, self._raw)
        )

    @dispatched("allgather_coalesced")
    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: c10d.AllgatherOptions
    ) -> Work:
        if len(outputs) != self.size() or any(len(each) != len(inputs) for each in outputs):
            raise ValueError(f"the outputs must be {self.size()} lists of {len(inputs)} tensors")
        calls = [([each[n] for each in outputs], x, None, self._raw) for n, x in enumerate(inputs)]
        tensors = [tensor for each in outputs for tensor in each]
        return self._run_each("all_gather", tensors, opts, data_movement.gather, calls)

    @dispatched("_allgather_base")
    def all_gather_single(self, output: Tensor, input: Tensor, opts: c10d.AllgatherOptions) -> Work:
        arguments = output, input, None, self._raw
        return self._run("all_gather", [output], opts, data_movement.gather_single, arguments)

    @dispatched("allgather_into_tensor_coalesced")
    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: c10d.AllgatherOptions
    ) -> Work:
        calls = [(*pair, None, self._raw) for pair in zip(outputs, inputs, strict=True)]
        return self._run_each("all_gather", outputs, opts, data_movement.gather_single, calls)

    @dispatched("gather")
    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: c10d.GatherOptions) -> Work:
        arguments = _inner(outputs), _only(inputs), opts.rootRank, self._raw
        return self._run("gather", arguments[0], opts, data_movement.gather, arguments)

    @dispatched("gather_single")
    def gather_single(self, output: Tensor, input: Tensor, opts: c10d.GatherOptions) -> Work:
        arguments = output, input, opts.rootRank, self._raw
        return self._run("gather", [output], opts, data_movement.gather_single, arguments)

    @dispatched("scatter")
    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: c10d.ScatterOptions) -> Work:
        arguments = _only(outputs), _inner(inputs), opts.rootRank, self._raw
        return self._run("scatter", outputs, opts, data_movement.scatter, arguments)

    @dispatched("alltoall")
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: c10d.AllToAllOptions) -> Work:
        arguments = outputs, inputs, self._raw
        return self._run("all_to_all", outputs, opts, data_movement.all_to_all, arguments)

    @dispatched("alltoall_base")
    def all_to_all_single(
        self, output: Tensor, input: Tensor, received: Any, sent: Any, opts: c10d.AllToAllOptions
    ) -> Work:
        arguments = output, input, list(received), list(sent), self._raw
        return self._run("all_to_all", [output], opts, data_movement.all_to_all_single, arguments)

    @dispatched("barrier")
    def barrier(self, opts: c10d.BarrierOptions) -> Work:
        """Also waits for the group's earlier asynchronous collectives, as Gloo's does."""
        earlier = self._runtime.collectives(self._comm)
        work = self._run("barrier", [], opts, data_movement.barrier, ())
        work = Work([], [*work.calls, *earlier]) if earlier else work
        if not opts.asyncOp:
            work.wait()
        return work

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """A barrier with a timeout. As with any call, the error names all the missing ranks."""
        opts = c10d.BarrierOptions()
        opts.asyncOp = False
        self.barrier(opts, timeout=timeout)

    @dispatched("send")
    def send(self, tensors: Tensors, dst: int, tag: int) -> Work:
        arguments = _only(tensors), dst, tag, self._raw, self._sends_wait
        return self._run("send", tensors, None, data_movement.send, arguments)

    @dispatched("recv")
    def recv(self, tensors: Tensors, src: int, tag: int) -> Work:
        arguments = _only(tensors), src, tag, self._raw
        return self._run("recv", tensors, None, data_movement.recv, arguments)

    @dispatched("recv_anysource")
    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        arguments = _only(tensors), None, tag, self._raw
        return self._run("recv", tensors, None, data_movement.recv, arguments)

    # The names that other versions of torch use
    allreduce_sparse = allreduce
    gather_into_tensor = gather_single
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalescing = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._coalescing = self._coalescing or [], None
        outputs = [tensor for work in works for tensor in work.outputs]
        return Work(outputs, [call for work in works for call in work.calls])

    # Groups made from this one. torch's own methods need a backend that is written in C++.

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Any = None,
    ) -> Self | None:
        if self.rank() not in ranks:
            return None
        if not all(0 <= rank < self.size() for rank in ranks):
            raise ValueError(f"ranks={ranks} are not all in a group of {self.size()}")
        ranks = private.split_order(ranks)
        name = group_name or f"{self._name}:split:{ranks}"
        options = SimpleNamespace(
            store=c10d.PrefixStore(f"{name}/", self._store),
            timeout=timeout or self.options._timeout,
            group_id=name,
            global_ranks_in_group=[self._comm.members[rank] for rank in ranks],
        )
        group = type(self)(options, self)
        group.setGroupDesc(group_desc or f"{self._description}:split")
        return group

    def merge_remote_group(self, *args: Any, **kwargs: Any) -> Self:
        raise NotImplementedError("ringcomm does not merge groups: make one with all the ranks")

    # Outliving a rank

    def commit(self) -> None:
        """Return on all of the group's surviving ranks, or raise on all of them."""
        try:
            self._group.barrier() if self._runtime.solo else self._group.commit()
        except DistributedError as error:
            raise translate(error, self._comm.label) from None

    @property
    def waiting(self) -> int:
        """How many processes wait for `regroup` to let them in. Ranks hear at different times."""
        return self._group.waiting

    @property
    def gpu_route(self) -> str | None:
        """As `ringcomm.ProcessGroup.gpu_route`."""
        return self._group.gpu_route

    # Timeouts and shutdown

    def set_timeout(self, timeout: timedelta) -> None:
        self._comm.timeout, self.options._timeout = timeout.total_seconds(), timeout

    def abort(self) -> None:
        """Fail this group's calls, running ones included, on every rank."""
        if not self._runtime.inherited:
            self._comm.abort("aborted the group")
        self._store = None  # torch's own stays open, as it does when Gloo is aborted
        self.shutdown()

    def shutdown(self) -> None:
        """Wait for the running collectives, then leave. Safe to call twice."""
        runtime = self._runtime
        if not runtime.inherited:
            if not runtime.is_inside():  # or a signal handler calls, and cannot wait
                runtime.drain(None if self._owns_runtime else self._comm)
                is_default = self._owns_runtime and self._store and self is dist.group.WORLD
                if is_default and not runtime.solo and private.has_own_tcp_store():
                    runtime.give_up_store(self._store)
            self._store = None
            runtime.close() if self._owns_runtime else self._group.close()
