"""The choice of what carries the data."""

from enum import Enum

from ringcomm.errors import ConfigurationError


class Backend(Enum):
    """What carries the data."""

    AUTO = "auto"
    """Shared memory within a host, TCP between hosts, NCCL or RCCL for GPU tensors."""
    TCP = "tcp"
    CPU = "cpu"
    """Shared memory, so one host only."""
    NCCL = "nccl"
    RCCL = "rccl"

    def __str__(self) -> str:
        return self.value

    @classmethod
    def _missing_(cls, value: object) -> "Backend":
        if isinstance(value, str) and value.upper() in cls.__members__:
            return cls[value.upper()]
        raise ConfigurationError(f"unknown backend {value!r}: use {', '.join(map(str, cls))}")

    @property
    def supports_gpu(self) -> bool:
        return self not in (Backend.TCP, Backend.CPU)

    @property
    def supports_multi_node(self) -> bool:
        return self is not Backend.CPU
