"""Settings: which backend, how patient, and how the sockets are tuned."""

import difflib
import os
import re
import ssl
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from enum import Enum
from typing import Any, ClassVar, Self, TypeVar

from ringcomm import limits
from ringcomm.errors import ConfigurationError

T = TypeVar("T")
DEFAULT_PORT = 29503
_HOST = re.compile(r"[\w.-]+|[\da-fA-F.]*(:[\da-fA-F.]*){2,7}")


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


def parse_flag(text: str) -> bool:
    word = text.strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("expected true or false")
    return word in ("1", "true", "yes", "on")


def parse_ports(text: str) -> range:
    first, _, last = text.partition("-")
    if not (first.isdecimal() and last.isdecimal() and 1 <= int(first) <= int(last) <= 65535):
        raise ValueError("expected the first and last port, such as 40000-40099")
    return range(int(first), int(last) + 1)


def parse_setting(name: str, text: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise ConfigurationError(f"{name}={text!r} is not valid: {error}") from None


def check_integer(name: str, value: object, low: int, high: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        raise ConfigurationError(f"{name} must be an integer from {low} to {high}, not {value!r}")


def _refuse_unknown(what: str, names: Iterable[str], known: Iterable[str]) -> None:
    known = sorted(known)
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {nearest[0]!r}?" if nearest else f"use {', '.join(known)}"
            raise ConfigurationError(f"unknown {what} {name!r}: {hint}")


_VARIABLES: dict[str, Callable[[str], object]] = {
    "backend": Backend,
    "timeout": float,
    "heartbeat_timeout": float,
    "tcp_port": int,
    "token": str,
    "insecure": parse_flag,
    "deterministic": parse_flag,
    "early_limit": int,
    "segment_size": int,
}
_TCP_PARAMETERS: dict[str, Callable[[str], object]] = {
    "tcp_nodelay": parse_flag,
    "tcp_keepalive": parse_flag,
    "tcp_buffer_size": int,
    "tcp_socket_buffer_size": int,
    "tcp_streams": int,
    "tcp_interface": str,
    "tcp_advertise": str,
    "tcp_port_range": str,
}
_GPU_SETTINGS: dict[str, Callable[[str], object]] = {
    "enable_gdr": parse_flag,
    "enable_p2p": parse_flag,
    "enable_ib": parse_flag,
    "debug_level": str.upper,
    "interface": str,
    "high_priority_stream": parse_flag,
    "min_ctas": int,
    "max_ctas": int,
}
_DEBUG_LEVELS = ("VERSION", "WARN", "INFO", "TRACE")


def _from_environment(parsers: Mapping[str, Callable[[str], object]]) -> dict[str, object]:
    variables = {name: f"RINGCOMM_{name.upper()}" for name in parsers}
    return {
        name: parse_setting(variable, text, parsers[name])
        for name, variable in variables.items()
        if (text := os.environ.get(variable))
    }


@dataclass(frozen=True)
class Tls:
    """Encrypts TCP connections. Every rank both accepts and dials, so it takes both contexts."""

    server: ssl.SSLContext
    client: ssl.SSLContext


@dataclass(init=False)
class BackendConfig:
    """A group's settings. A field that is not given comes from `RINGCOMM_<FIELD>`, if set."""

    backend: Backend = Backend.AUTO
    timeout: float = 600.0
    """Seconds that joining, and any call without its own `timeout`, may take."""
    heartbeat_timeout: float = 30.0
    """Seconds of silence after which this rank counts as lost."""
    tcp_port: int = DEFAULT_PORT
    """The rendezvous port, where an address names none."""
    token: str | None = field(default=None, repr=False)
    """The job's secret, which every connection must prove."""
    insecure: bool = False
    """Allows listening beyond loopback without a token."""
    tls: Tls | None = None
    deterministic: bool = False
    """Makes every reduction the left fold in rank order, bit for bit."""
    early_limit: int = 64 * limits.MIB
    """Bytes that this rank may send to each peer ahead of the peer's receives."""
    segment_size: int | None = None
    """Bytes in each pipelined piece of an array; by default, what suits the transport."""
    parameters: dict[str, str] = field(default_factory=dict)
    """Settings of one backend: `tcp_*`, `nccl_*` and `rccl_*`."""

    def __init__(self, **given: Any) -> None:
        self.parameters = {}
        self.update(**_from_environment(_VARIABLES), parameters=_from_environment(_TCP_PARAMETERS))
        self.update(**given)

    @classmethod
    def tcp(cls, **given: Any) -> Self:
        """Sockets only."""
        return cls._preset(Backend.TCP, {"tcp_buffer_size": str(TcpConfig.buffer_size)}, given)

    @classmethod
    def cpu(cls, **given: Any) -> Self:
        """Shared memory only."""
        return cls._preset(Backend.CPU, {}, given)

    @classmethod
    def nccl(cls, **given: Any) -> Self:
        """NCCL for tensors on NVIDIA GPUs, or an error at joining that says what is missing."""
        return cls._preset(Backend.NCCL, NcclConfig().to_parameters(), given)

    @classmethod
    def rccl(cls, **given: Any) -> Self:
        """RCCL for tensors on AMD GPUs, or an error at joining that says what is missing."""
        return cls._preset(Backend.RCCL, RcclConfig().to_parameters(), given)

    @classmethod
    def _preset(cls, backend: Backend, parameters: dict[str, str], given: dict[str, Any]) -> Self:
        config = cls(**{"backend": backend, **given})
        config.parameters = parameters | config.parameters
        return config

    def update(self, **given: Any) -> Self:
        """Set fields, except those given as `None`. `parameters` are added to the present ones."""
        _refuse_unknown("setting", given, (each.name for each in fields(self)))
        changes = {name: value for name, value in given.items() if value is not None}
        if "backend" in changes:
            changes["backend"] = Backend(changes["backend"])
        if "parameters" in changes:
            pairs = dict(changes["parameters"]).items()
            added = {name: str(value) for name, value in pairs if value is not None}
            changes["parameters"] = self.parameters | added
        vars(self).update(changes)
        return self

    def validate(self) -> None:
        """Raise `ConfigurationError` if a setting is nonsense."""
        self.backend = Backend(self.backend)
        for name in ("timeout", "heartbeat_timeout"):
            seconds = getattr(self, name)
            if seconds is True or not (isinstance(seconds, int | float) and seconds > 0):
                raise ConfigurationError(f"{name} must be a positive number, not {seconds!r}")
        for name in ("deterministic", "insecure"):
            if not isinstance(flag := getattr(self, name), bool):
                raise ConfigurationError(f"{name} must be True or False, not {flag!r}")
        if self.token is not None and not (isinstance(self.token, str) and self.token):
            raise ConfigurationError("token must be a string that is not empty")
        if self.tls is not None and not isinstance(self.tls, Tls):
            raise ConfigurationError(f"tls must be a ringcomm.Tls, not {type(self.tls).__name__}")
        check_integer("tcp_port", self.tcp_port, 0, 65535)
        check_integer("early_limit", self.early_limit, 0, 1 << 62)
        if self.segment_size is not None:
            check_integer("segment_size", self.segment_size, 1, limits.FRAME)
        for kind in (TcpConfig, NcclConfig, RcclConfig):
            kind.from_backend_config(self).validate()


@dataclass
class TcpConfig:
    """How the data sockets are set up."""

    base_port: int = DEFAULT_PORT
    """The rendezvous port, where an address names none."""
    nodelay: bool = True
    keepalive: bool = True
    buffer_size: int = 65536
    """Each connection's staging buffer for small frames. This is not the kernel's buffer."""
    socket_buffer_size: int | None = None
    """The kernel's buffers. Setting them turns off its autotuning, which is usually better."""
    streams: int = 1
    """Connections to each peer, over which large transfers are striped."""
    interface: str | None = None
    """Where to listen: an interface's name or address. By default, the one that reaches the
    rendezvous."""
    advertise: str | None = None
    """The host that peers dial, where that is not the listening address, as behind NAT."""
    port_range: str | None = None
    """The ports to listen on, such as `"40000-40099"`. By default, any free one."""

    @property
    def ports(self) -> range | None:
        if self.port_range is None:
            return None
        return parse_setting("tcp_port_range", str(self.port_range), parse_ports)

    @classmethod
    def from_backend_config(cls, config: BackendConfig) -> Self:
        """Read `tcp_port` and the `tcp_*` parameters."""
        ours = {
            name: text
            for name, text in config.parameters.items()
            if name.startswith("tcp_") or f"tcp_{name}" in _TCP_PARAMETERS  # a forgotten prefix
        }
        _refuse_unknown("parameter", ours, _TCP_PARAMETERS)
        settings: dict[str, Any] = {
            name.removeprefix("tcp_"): parse_setting(name, str(text), _TCP_PARAMETERS[name])
            for name, text in ours.items()
        }
        return cls(base_port=config.tcp_port, **settings)

    def to_backend_config(self) -> BackendConfig:
        """A sockets-only configuration with these settings."""
        values = {name: getattr(self, name.removeprefix("tcp_")) for name in _TCP_PARAMETERS}
        parameters = {name: value for name, value in values.items() if value is not None}
        return BackendConfig.tcp(tcp_port=self.base_port, parameters=parameters)

    def validate(self) -> None:
        """Raise `ConfigurationError` if a setting is nonsense."""
        check_integer("base_port", self.base_port, 0, 65535)
        check_integer("buffer_size", self.buffer_size, 1, 1024 * limits.MIB)
        check_integer("streams", self.streams, 1, 64)
        for name in ("interface", "advertise"):
            text = getattr(self, name)
            if text is not None and not (isinstance(text, str) and _HOST.fullmatch(text)):
                raise ConfigurationError(f"tcp_{name} must be a name or an address, not {text!r}")
        if self.port_range is not None:
            parse_setting("tcp_port_range", str(self.port_range), parse_ports)
        if self.socket_buffer_size is not None:
            check_integer("socket_buffer_size", self.socket_buffer_size, 1, 1024 * limits.MIB)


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
    def from_backend_config(cls, config: BackendConfig) -> Self:
        """Read the `nccl_*` parameters, or the `rccl_*` ones."""
        prefix = f"{cls.backend}_"
        ours = {name: text for name, text in config.parameters.items() if name.startswith(prefix)}
        _refuse_unknown("parameter", ours, (prefix + name for name in _GPU_SETTINGS))
        settings: dict[str, Any] = {
            name: parse_setting(prefix + name, str(ours[prefix + name]), parse)
            for name, parse in _GPU_SETTINGS.items()
            if prefix + name in ours
        }
        if config.backend is not cls.backend:  # who did not ask for the library wants no log of it
            settings.setdefault("debug_level", None)
        return cls(**settings)

    def to_parameters(self) -> dict[str, str]:
        return {
            f"{self.backend}_{name}": str(value).lower() if isinstance(value, bool) else str(value)
            for name in _GPU_SETTINGS
            if (value := getattr(self, name)) is not None
        }

    def to_backend_config(self) -> BackendConfig:
        """A configuration that asks for this library, with these settings."""
        return BackendConfig(backend=self.backend, parameters=self.to_parameters())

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

    def validate(self) -> None:
        """Raise `ConfigurationError` if a setting is nonsense."""
        for name, parse in _GPU_SETTINGS.items():
            value = getattr(self, name)
            if parse is parse_flag and not isinstance(value, bool):
                raise ConfigurationError(f"{name} must be True or False, not {value!r}")
            if parse is int and value is not None:
                check_integer(name, value, 1, 1024)
        if self.min_ctas and self.max_ctas and self.min_ctas > self.max_ctas:
            raise ConfigurationError(f"min_ctas={self.min_ctas} is above max_ctas={self.max_ctas}")
        if self.debug_level is not None:
            _refuse_unknown("debug_level", [str(self.debug_level).upper()], _DEBUG_LEVELS)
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
