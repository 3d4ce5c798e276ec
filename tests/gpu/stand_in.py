"""GPUs for machines without one: Gloo in NCCL's place, and CPU tensors that pose as a GPU's."""

import contextvars
import os
import threading
import weakref

import torch
import torch.distributed as dist

from ringcomm.gpu import hardware, worker

CARD = contextvars.ContextVar("card")
"""Which GPU the running task has. By default each process has its own."""


class GpuTensor(torch.Tensor):
    """Like a real one, it cannot be seen as numpy memory. What is made from it is one too."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        """Inside a `torch.distributed` call, too, its views must stay of this class."""
        if getattr(function, "__module__", "") == dist.all_reduce.__module__:
            return torch.overrides.redispatch_function(function, types, args, kwargs or {})
        return super().__torch_function__(function, types, args, kwargs)

    def numpy(self, **_):
        raise TypeError("a GPU tensor has no host memory")

    def __repr__(self):
        return f"gpu({host(self)!r})"


def gpu(values, dtype=None):
    return torch.as_tensor(values, dtype=dtype).clone().as_subclass(GpuTensor)


def host(tensor):
    assert isinstance(tensor, GpuTensor), f"{type(tensor).__name__} is not on the GPU"
    return tensor.as_subclass(torch.Tensor)


class Stream:
    """Work is done as it is enqueued, except for a `kernel`, which runs until it is told to end."""

    def __init__(self, device=None):
        self.kernels = []

    def kernel(self):
        self.kernels.append(threading.Event())
        return self.kernels[-1]


class Event:
    def record(self, stream):
        self.kernels = list(stream.kernels)

    def query(self):
        return all(kernel.is_set() for kernel in self.kernels)

    def wait(self, stream):
        """What follows on `stream` would run at once, so here its thread has to wait."""
        assert all(kernel.wait(20) for kernel in self.kernels)


class Streams(threading.local):
    Stream, Event = Stream, Event

    def __init__(self):
        self.current = Stream()

    def current_stream(self, device=None):
        return self.current

    def set_stream(self, stream):
        self.current = stream


class Library:
    """Gloo on loopback, as strict as NCCL about its tensors, with a record of its calls."""

    def __init__(self, store, members, rank, timeout, before):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = timeout
        self.gloo = dist.ProcessGroupGloo(store, rank, len(members), options)
        self.rank, self.calls, self.ended, self._before = rank, [], None, before
        self.members, self.tensors = members, []
        """The job's ranks in it; and the size of each tensor given, with a weak reference."""

    def __getattr__(self, name):
        def call(*args):
            for tensor in (t for arg in args for t in (arg if type(arg) is list else [arg])):
                if isinstance(tensor, torch.Tensor):
                    assert host(tensor).is_contiguous()
                    assert tensor.dtype is not torch.int16
                    assert not tensor.is_complex()
                    self.tensors.append((tensor.nbytes, weakref.ref(tensor)))
            self.calls.append(name)
            self._before(self)
            work = getattr(self.gloo, name)(*args)
            return _Lazy(work) if name == "_reduce_scatter_base" else work

        return call

    def abort(self):
        """Gloo's own does nothing, but its sockets close as it is dropped."""
        self.ended, self.gloo = "aborted", None

    def shutdown(self):
        self.ended, self.gloo = "shut down", None


class _Lazy:
    """Gloo's reduce-scatter does not complete until it is waited for."""

    def __init__(self, work):
        self.wait = work.wait

    def is_completed(self):
        return True


class StandIn(hardware.Hardware):
    library = "gloo"

    def __init__(self):
        self.streams, self.libraries = Streams(), []
        self.before_call = lambda library: None

    def lacks(self, backend):
        return None

    def holds(self, tensor):
        return isinstance(tensor, GpuTensor)

    def identity(self, device):
        return f"GPU {CARD.get(os.getpid())}"

    def pinned(self, model):
        return torch.empty(model.shape, dtype=model.dtype)

    def record_stream(self, tensor, stream):
        pass

    def connect(self, store, members, rank, device, config):
        timeout = hardware.timeout_of(config)
        library = Library(store, members, rank, timeout, lambda it: self.before_call(it))
        self.libraries.append(library)
        return library


def carried(cards, sender, receiver):
    """The sizes of the messages that the library took from one rank of the job to another."""
    ends = (each for each in cards.libraries if each.members == [sender, receiver] and each.rank)
    return [nbytes for end in ends for nbytes, _ in end.tensors]


def install(setattr=setattr):
    setattr(hardware, "current", StandIn())
    setattr(torch.cuda, "_initialized", True)
    return hardware.current


def install_patiently():
    """For a spawned rank, whose library fails because a peer dies: news of that may be slow."""
    worker._AWAIT_CAUSE = 20
    return install()


def on_own_card(body):
    """For ranks that are tasks of one process."""

    async def run(group):
        CARD.set(group.ranks[group.rank])
        return await body(group)

    return run
