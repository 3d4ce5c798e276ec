"""Settings: the backend, the timeouts, and the tuning of sockets and of the GPU library."""

from ringcomm.config.backend import Backend
from ringcomm.config.checks import check_range
from ringcomm.config.gpu import NcclConfig, RcclConfig
from ringcomm.config.group import BackendConfig, Configuration, resolve
from ringcomm.config.tcp import DEFAULT_PORT, TcpConfig
from ringcomm.config.tls import Tls, TlsFiles
