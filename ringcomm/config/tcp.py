"""The settings of the data sockets."""

import re
from dataclasses import dataclass
from typing import Self

from ringcomm.config.checks import (
    HasParameters,
    Parsers,
    check_range,
    parse_flag,
    parse_parameters,
    parse_setting,
    refuse_unknown,
)
from ringcomm.errors import ConfigurationError
from ringcomm.support import limits

DEFAULT_PORT = 29503
SETTINGS: Parsers = {
    "nodelay": parse_flag,
    "keepalive": parse_flag,
    "buffer_size": int,
    "socket_buffer_size": int,
    "streams": int,
    "interface": str,
    "advertise": str,
    "port_range": str,
}
_HOST = re.compile(r"[\w.-]+|[\da-fA-F.]*(:[\da-fA-F.]*){2,7}")


def _parse_ports(text: str) -> range:
    first, _, last = text.partition("-")
    if not (first.isdecimal() and last.isdecimal() and 1 <= int(first) <= int(last) <= 65535):
        raise ValueError("expected the first and last port, such as 40000-40099")
    return range(int(first), int(last) + 1)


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
        return parse_setting("tcp_port_range", str(self.port_range), _parse_ports)

    @classmethod
    def from_backend_config(cls, config: HasParameters) -> Self:
        """Read `tcp_port` and the `tcp_*` parameters."""
        without_prefix = config.parameters.keys() & SETTINGS.keys()
        refuse_unknown("parameter", without_prefix, (f"tcp_{name}" for name in SETTINGS))
        return cls(config.tcp_port, **parse_parameters(config.parameters, "tcp_", SETTINGS))

    def to_parameters(self) -> dict[str, str]:
        values = {f"tcp_{name}": getattr(self, name) for name in SETTINGS}
        return {name: str(value) for name, value in values.items() if value is not None}

    def validate(self) -> None:
        """Raise `ConfigurationError` if a setting is not valid."""
        check_range("base_port", self.base_port, 0, 65535)
        check_range("buffer_size", self.buffer_size, 1, 1024 * limits.MIB)
        check_range("streams", self.streams, 1, 64)
        for name in ("interface", "advertise"):
            text = getattr(self, name)
            if text is not None and not (isinstance(text, str) and _HOST.fullmatch(text)):
                raise ConfigurationError(f"tcp_{name} must be a name or an address, not {text!r}")
        if self.port_range is not None:
            parse_setting("tcp_port_range", str(self.port_range), _parse_ports)
        if self.socket_buffer_size is not None:
            check_range("socket_buffer_size", self.socket_buffer_size, 1, 1024 * limits.MIB)
