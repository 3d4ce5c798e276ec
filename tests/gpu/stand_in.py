"""GPUs for ranks that may be tasks of one process, and a record of what their library is given.

On the rig (`tests/platforms/gpu`) these are torch's CUDA tensors and its `ProcessGroupNCCL`.
Elsewhere Gloo takes NCCL's place, and CPU tensors pose as a GPU's, with no streams to wait for.
"""

import asyncio
import contextvars
import os
import weakref

import torch
import torch.distributed as dist

from ringcomm.gpu import hardware, worker

ON_RIG = "RIG_FOLDER" in os.environ
DEVICE = torch.device("cuda", 1)
"""Where the rig keeps every rank's tensors. It is no thread's default, so a slip shows on GPU 0."""
CARD = contextvars.ContextVar("card")
"""Which GPU the running task claims to have. By default each process has its own."""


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


def on_gpu(tensor):
    """The same values, with the same strides."""
    if not ON_RIG:
        return tensor.as_subclass(GpuTensor)
    shape, strides = tensor.shape, tensor.stride()
    return torch.empty_strided(shape, strides, dtype=tensor.dtype, device=DEVICE).copy_(tensor)


def gpu(values, dtype=None):
    return on_gpu(torch.as_tensor(values, dtype=dtype).clone())


def host(tensor):
    assert hardware.current.holds(tensor), f"{type(tensor).__name__} is not on the GPU"
    return tensor.cpu().as_subclass(torch.Tensor)


class Library:
    """A process group of torch's, with a record of its calls."""

    def __init__(self, group, members, rank, before):
        self.group, self.rank, self._before = group, rank, before
        self.calls, self.ended = [], None
        self.members, self.tensors = members, []
        """The job's ranks in it; and the size of each tensor given, with a weak reference."""

    def __getattr__(self, name):
        def call(*args):
            for tensor in (t for arg in args for t in (arg if type(arg) is list else [arg])):
                if isinstance(tensor, torch.Tensor):
                    assert hardware.current.holds(tensor)
                    self.tensors.append((tensor.nbytes, weakref.ref(tensor)))
            self.calls.append(name)
            self._before(self)
            work = getattr(self.group, name)(*args)
            return _Lazy(work) if name == "_reduce_scatter_base" and not ON_RIG else work

        return call

    def abort(self):
        """Gloo's own does nothing, but its sockets close as it is dropped."""
        self.group.abort()
        self.ended, self.group = "aborted", None

    def shutdown(self):
        self.group.shutdown()
        self.ended, self.group = "shut down", None


class _Lazy:
    """Gloo's reduce-scatter does not complete until it is waited for."""

    def __init__(self, work):
        self.wait = work.wait

    def is_completed(self):
        return True


class Recording(hardware.Hardware):
    def __init__(self):
        self.libraries, self.before_call = [], lambda library: None

    def identity(self, device):
        return f"GPU {CARD.get(os.getpid())}"

    def connect(self, store, members, rank, device, config):
        group = self.make_group(store, members, rank, device, config)
        self.libraries.append(library := Library(group, members, rank, self._before))
        return library

    make_group = hardware.Hardware.connect

    def _before(self, library):
        self.before_call(library)


class _NoStreams:
    """Work on the CPU is done at once, so this serves as every stream and every event."""

    def _itself(self, *_):
        return self

    Stream = Event = current_stream = set_stream = record = wait = query = _itself


class OnGloo(Recording):
    library, streams = "gloo", _NoStreams()

    def lacks(self, backend):
        return None

    def holds(self, tensor):
        return isinstance(tensor, GpuTensor)

    def pinned(self, model):
        return torch.empty(model.shape, dtype=model.dtype)

    def record_stream(self, tensor, stream):
        pass

    def make_group(self, store, members, rank, device, config):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = hardware.timeout_of(config)
        return dist.ProcessGroupGloo(store, rank, len(members), options)


LIBRARY = "nccl" if ON_RIG else "gloo"


def carried(cards, sender, receiver):
    """The sizes of the messages that the library took from one rank of the job to another."""
    ends = (each for each in cards.libraries if each.members == [sender, receiver] and each.rank)
    return [nbytes for end in ends for nbytes, _ in end.tensors]


def install(setattr=setattr):
    setattr(hardware, "current", Recording() if ON_RIG else OnGloo())
    if not ON_RIG:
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


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.002)
