"""The settings of NCCL and RCCL, and the libraries' own variables for them."""

import re
from dataclasses import dataclass
from typing import ClassVar, Self

from ringcomm.config.backend import Backend
from ringcomm.config.checks import (
    HasParameters,
    Parsers,
    check_flag,
    check_range,
    parse_flag,
    parse_parameters,
    refuse_unknown,
)
from ringcomm.errors import ConfigurationError

_SETTINGS: Parsers = {
    "enable_gdr": parse_flag,
    "enable_p2p": parse_flag,
    "enable_ib": parse_flag,
    "debug_level": lambda text: text.upper() or None,
    "interface": str,
    "high_priority_stream": parse_flag,
    "min_ctas": int,
    "max_ctas": int,
}
_DEBUG_LEVELS = ("VERSION", "WARN", "INFO", "TRACE")
_MOST_CTAS = 1024
"""More than any library uses. Each lowers a bound to its own limit."""


def _text(value: object) -> str:
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


@dataclass
class GpuConfig:
    """What NCCL and RCCL have in common. A variable of the library's own, if set, comes first."""

    backend: ClassVar[Backend]
    enable_gdr: bool = True
    """Lets network cards reach GPU memory directly, where the library judges that they can."""
    enable_p2p: bool = True
    """Lets the GPUs of one host reach each other's memory."""
    enable_ib: bool = True
    """Lets the library use InfiniBand and RoCE rather than sockets."""
    debug_level: str | None = None
    """How much the library logs: VERSION, WARN, INFO or TRACE."""
    interface: str | None = None
    """The network interfaces for the library's sockets, written as for `NCCL_SOCKET_IFNAME`."""
    high_priority_stream: bool = False
    min_ctas: int | None = None
    max_ctas: int | None = None
    """Bounds on the thread blocks that one collective occupies."""

    @classmethod
    def from_backend_config(cls, config: HasParameters) -> Self:
        """Read the `nccl_*` parameters, or the `rccl_*` ones."""
        settings = parse_parameters(config.parameters, f"{cls.backend}_", _SETTINGS)
        if config.backend is not cls.backend:  # the library logs only if it was asked for by name
            settings.setdefault("debug_level", None)
        return cls(**settings)

    def to_parameters(self) -> dict[str, str]:
        """`None` is left out, or is the empty string where it differs from the default."""
        values = {name: getattr(self, name) for name in _SETTINGS}
        return {
            f"{self.backend}_{name}": _text(value)
            for name, value in values.items()
            if value is not None or getattr(type(self), name) is not None
        }

    def variables(self) -> dict[str, str]:
        """The library's variables for the settings that are not its default. RCCL reads NCCL's."""
        wanted = {
            "NCCL_NET_GDR_LEVEL": None if self.enable_gdr else "LOC",
            "NCCL_P2P_DISABLE": None if self.enable_p2p else "1",
            "NCCL_IB_DISABLE": None if self.enable_ib else "1",
            "NCCL_DEBUG": self.debug_level,
            "NCCL_SOCKET_IFNAME": self.interface,
        }
        return {name: text for name, text in wanted.items() if text is not None}

    def cta_bounds(self) -> dict[str, int]:
        """The bounds to give the library, which refuses a minimum that comes with no maximum."""
        if self.min_ctas:
            return {"min_ctas": self.min_ctas, "max_ctas": self.max_ctas or _MOST_CTAS}
        return {"max_ctas": self.max_ctas} if self.max_ctas else {}

    def validate(self) -> None:
        """Raise `ConfigurationError` if a setting is not valid."""
        for name, parse in _SETTINGS.items():
            value = getattr(self, name)
            if parse is parse_flag:
                check_flag(name, value)
            if parse is int and value is not None:
                check_range(name, value, 1, _MOST_CTAS)
        if self.min_ctas and self.max_ctas and self.min_ctas > self.max_ctas:
            raise ConfigurationError(f"min_ctas={self.min_ctas} is above max_ctas={self.max_ctas}")
        if self.debug_level is not None:
            refuse_unknown("debug_level", [str(self.debug_level).upper()], _DEBUG_LEVELS)
        if self.interface is not None and not re.fullmatch(r"[\w.,:^=-]+", str(self.interface)):
            raise ConfigurationError(f"interface must name interfaces, not {self.interface!r}")


@dataclass
class NcclConfig(GpuConfig):
    """NCCL's settings."""

    backend = Backend.NCCL


@dataclass
class RcclConfig(GpuConfig):
    """RCCL's settings."""

    backend = Backend.RCCL
    debug_level: str | None = "INFO"
