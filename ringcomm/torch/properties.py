"""What torch asks about a group, or about its backend. A group here is its own backend."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ringcomm.torch import private


@private.uncompiled
class GroupProperties(dist.ProcessGroup):
    supports_splitting = supports_coalescing = supports_shrinking = supports_time_estimate = False
    supports_reconfigure = supports_window = use_pg_for_symm_mem_rendezvous = False

    def __init__(self, rank: int, size: int, options: Any) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._name, self._description, self._store = options.group_id, "", options.store
        self._rank, self._size, self._sequence_number = rank, size, 0
        self.options = private.backend_options(self.name())
        self.options.global_ranks_in_group = options.global_ranks_in_group
        self.options.group_name = options.group_id

    def rank(self) -> int:
        """torch's own method takes ten times as long, and every `dist.send` calls it."""
        return self._rank

    def size(self) -> int:
        return self._size

    def name(self) -> str:
        return "ringcomm"

    def getBackendName(self) -> str:
        return self.name()

    def getGroupName(self) -> str:
        return str(self._name)

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Any:
        return self._store

    def _get_backend(self, device: torch.device) -> Any:
        return private.as_backend(self)

    def get_backend(self, device: torch.device) -> Any:
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(kind) for kind in ("cpu", "cuda")[: 1 + torch.cuda.is_available()]]

    def _get_sequence_number_for_group(self) -> int:
        """How many calls this rank has made on the group."""
        return self._sequence_number

    def _set_sequence_number_for_group(self) -> None:
        """The count starts at 0 on every rank, so there is nothing to agree on. Gloo's too."""

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self.set_timeout(timeout)

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def eager_connect_single_device(self, device: torch.device) -> None:
        """Ranks connect on first use."""
