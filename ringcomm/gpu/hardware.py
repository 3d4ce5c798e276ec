"""All that is particular to real GPUs and to NCCL. The rest works over any torch process group."""

import os
import socket
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from ringcomm.config import Backend, BackendConfig, NcclConfig, RcclConfig
from ringcomm.gpu import variables
from ringcomm.support import system

_LONGEST = 1e8  # seconds; torch counts them in nanoseconds


def timeout_of(config: BackendConfig) -> timedelta:
    return timedelta(seconds=min(config.timeout, _LONGEST))


@cache
def _host() -> str:
    """What NCCL tells hosts apart by."""
    return os.environ.get("NCCL_HOSTID", socket.gethostname() + system.boot_id())


class Hardware:
    """NVIDIA's or AMD's: a ROCm build of torch says "cuda" for its GPUs and "NCCL" for RCCL."""

    streams: Any = torch.cuda
    """Has `Stream`, `Event`, `set_stream` and `current_stream`."""

    @property
    def library(self) -> str | None:
        """The name of the collectives library in this build of torch, if it has one."""
        if not (dist.is_available() and dist.is_nccl_available()):
            return None
        return "rccl" if torch.version.hip else "nccl"

    def lacks(self, backend: Backend) -> str | None:
        """What `backend` needs and this process does not have."""
        built = "ROCm" if torch.version.hip else "CUDA" if torch.version.cuda else "CPU"
        needed = "ROCm" if backend is Backend.RCCL else "CUDA"
        if built != needed:
            return f"a {needed} build of torch, but torch {torch.__version__} is a {built} build"
        if not self.library:
            return f"a build of torch with {backend.name}, which torch {torch.__version__} lacks"
        if not torch.cuda.is_available():
            return "a GPU, but torch sees none: check the driver and CUDA_VISIBLE_DEVICES"
        return None

    def device_for(self, index: int) -> torch.device:
        if not torch.cuda.is_available():
            return torch.device("cpu")
        return torch.device("cuda", index % torch.cuda.device_count())

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cuda

    def identity(self, device: torch.device) -> str:
        """Equal for two processes if the library takes their GPUs for one: by host and bus id.

        A UUID would not do. MIG slices of one card each have their own, and AMD's may have none.
        """
        gpu: Any = torch.cuda.get_device_properties(device)
        return f"{_host()}/{gpu.pci_domain_id}:{gpu.pci_bus_id}:{gpu.pci_device_id}"

    def pinned(self, model: torch.Tensor) -> torch.Tensor:
        """Host memory for `model`'s elements, which the GPU can copy to without the CPU."""
        return torch.empty(model.shape, dtype=model.dtype, device="cpu", pin_memory=True)

    def record_stream(self, tensor: torch.Tensor, stream: Any) -> None:
        """Keep the allocator from reusing `tensor`'s memory while `stream` still has work on it."""
        tensor.record_stream(stream)

    def connect(
        self, store: Any, members: list[int], rank: int, device: torch.device, config: BackendConfig
    ) -> Any:
        """A communicator that torch's default group knows nothing of."""
        settings = (RcclConfig if torch.version.hip else NcclConfig).from_backend_config(config)
        kind: Any = dist.ProcessGroupNCCL
        options = kind.Options(is_high_priority_stream=settings.high_priority_stream)
        options._timeout = timeout_of(config)
        options.global_ranks_in_group, options.group_name = members, store.prefix
        # Were it nonblocking, RCCL's all-to-all would report success before its launch, and torch
        # would go on polling a communicator that was aborted while it connected.
        options.config.blocking = 1
        for name, bound in settings.cta_bounds().items():
            setattr(options.config, name, bound)
        variables.set_defaults(settings.variables())
        with torch.cuda.device(device):
            with variables.no_watchdog():
                communicator = kind(store, rank, len(members), options)
            communicator.eager_connect_single_device(device)
        return communicator


current = Hardware()


def record(stream: Any) -> Any:
    """An event that is reached once `stream` has done all that it holds now."""
    event = current.streams.Event()
    event.record(stream)
    return event
