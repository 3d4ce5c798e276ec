"""A group's settings, with their defaults from the environment."""

import copy
import os
from dataclasses import dataclass, field, fields
from typing import Any, Self

from ringcomm.config.backend import Backend
from ringcomm.config.checks import (
    Parsers,
    check_flag,
    check_range,
    check_seconds,
    check_token,
    parse_flag,
    parse_setting,
    refuse_unknown,
)
from ringcomm.config.gpu import GpuConfig, NcclConfig, RcclConfig
from ringcomm.config.tcp import DEFAULT_PORT, SETTINGS, TcpConfig
from ringcomm.config.tls import Tls
from ringcomm.errors import ConfigurationError
from ringcomm.support import limits

_VARIABLES: Parsers = {
    "backend": Backend,
    "timeout": float,
    "heartbeat_timeout": float,
    "tcp_port": int,
    "token": str,
    "insecure": parse_flag,
    "deterministic": parse_flag,
    "early_limit": int,
    "segment_size": int,
    "single_copy": parse_flag,
    "strict": parse_flag,
}
_TCP_PARAMETERS = {f"tcp_{name}": parse for name, parse in SETTINGS.items()}


def _from_environment(parsers: Parsers) -> dict[str, object]:
    variables = {name: f"RINGCOMM_{name.upper()}" for name in parsers}
    return {
        name: parse_setting(variable, text, parsers[name])
        for name, variable in variables.items()
        if (text := os.environ.get(variable))
    }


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
    """By default from `RINGCOMM_TLS_CERT`, `RINGCOMM_TLS_KEY` and `RINGCOMM_TLS_CA`."""
    deterministic: bool = False
    """Makes every reduction the left fold in rank order, bit for bit."""
    early_limit: int = 64 * limits.MIB
    """Bytes that this rank may send to each peer ahead of the peer's receives."""
    segment_size: int | None = None
    """Bytes in each pipelined piece of an array; by default, what suits the transport."""
    single_copy: bool = True
    """Lets ranks on one host read large arrays out of each other's memory, if the system does."""
    strict: bool = False
    """Makes every send synchronous, and has torch's tensors agree in dtype and shape."""
    parameters: dict[str, str] = field(default_factory=dict)
    """Settings of one backend: `tcp_*`, `nccl_*` and `rccl_*`."""

    def __init__(self, **given: Any) -> None:
        self.parameters = {}
        self.update(**_from_environment(_VARIABLES), parameters=_from_environment(_TCP_PARAMETERS))
        self.update(**given)
        self.tls = Tls.from_environment() if self.tls is None else self.tls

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
        if name := next((name for name in given if name in SETTINGS), None):
            raise ConfigurationError(
                f"{name} is a setting of TCP: use TcpConfig({name}=...),"
                f" or parameters={{'tcp_{name}': ...}}"
            )
        refuse_unknown("setting", given, (each.name for each in fields(self)))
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
        """Raise `ConfigurationError` if a setting is not valid."""
        self.backend = Backend(self.backend)
        for name in ("timeout", "heartbeat_timeout"):
            check_seconds(name, getattr(self, name))
        for name in ("deterministic", "insecure", "single_copy", "strict"):
            check_flag(name, getattr(self, name))
        check_token(self.token)
        if self.tls is not None and not isinstance(self.tls, Tls):
            raise ConfigurationError(f"tls must be a ringcomm.Tls, not {type(self.tls).__name__}")
        check_range("tcp_port", self.tcp_port, 0, 65535)
        check_range("early_limit", self.early_limit, 0, 1 << 62)
        if self.segment_size is not None:
            check_range("segment_size", self.segment_size, 1, limits.FRAME)
        for kind in (TcpConfig, NcclConfig, RcclConfig):
            kind.from_backend_config(self).validate()


Configuration = BackendConfig | TcpConfig | GpuConfig | Backend | str | None
"""What `config=` takes."""


def resolve(config: Configuration) -> BackendConfig:
    """A valid `BackendConfig` that shares nothing with the caller's."""
    if isinstance(config, TcpConfig):
        config.validate()
        config = BackendConfig.tcp(tcp_port=config.base_port, parameters=config.to_parameters())
    elif isinstance(config, GpuConfig):
        config.validate()
        config = BackendConfig(backend=config.backend, parameters=config.to_parameters())
    elif config is None or isinstance(config, Backend | str):
        config = BackendConfig(backend=config)
    elif not isinstance(config, BackendConfig):
        raise TypeError(f"expected a BackendConfig, not {type(config).__name__}")
    config = copy.copy(config)
    config.parameters = dict(config.parameters)
    config.validate()
    return config
