"""Standing in for Gloo: groups that torch would give to Gloo are ringcomm's, under Gloo's name."""

import functools
import logging
import math
import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ringcomm.config import BackendConfig
from ringcomm.errors import CommunicationError, name_ranks
from ringcomm.support.system import monotonic
from ringcomm.torch import private
from ringcomm.torch.group import ProcessGroupRingcomm

log = logging.getLogger("ringcomm")
VARIABLE = "RINGCOMM_REPLACE_GLOO"


def replace_gloo() -> None:
    """Serve the Gloo groups that are made from now on, here and in processes that this one starts.

    Every rank must call this before it makes its first group. `dist.get_backend()` still says
    "gloo". A group that also has another backend is left to torch, with a warning, and so is
    a `ProcessGroupGloo` that the program constructs itself.
    """
    os.environ[VARIABLE] = "1"
    _install()


def serves(backend: str) -> bool:
    return bool(_install.cache_info().currsize) and _replaces(backend)


@functools.cache
def _install() -> None:
    private.redirect_groups(_replaces, GlooStandIn)
    if dist.is_gloo_available():
        private.watch_real_gloo(_warn_of_real_gloo)


@functools.cache  # so that it warns once
def _warn_of_real_gloo(line: str) -> None:
    log.warning(
        "the group made at %s stays on the real Gloo: that line constructs ProcessGroupGloo itself,"
        " and only init_process_group and new_group are redirected",
        line,
    )


@functools.cache  # so that it warns once
def _replaces(backend: str) -> bool:
    names = private.backends_of(backend)
    if "gloo" in names and len(names) > 1:
        log.warning(
            "groups with the backend %r stay on the real Gloo: torch cannot put a backend that is"
            " written in Python beside %s without breaking some of the group's calls",
            backend,
            " or ".join(sorted(names - {"gloo"})),
        )
    return names == {"gloo"}


@private.uncompiled
class GlooStandIn(ProcessGroupRingcomm):
    _has_gloo = False
    _raw = True

    @staticmethod
    def _configure(config: BackendConfig) -> str | None:
        # Gloo lets a rank hold the GIL or sit in a debugger for as long as no call times out.
        if not os.environ.get("RINGCOMM_HEARTBEAT_TIMEOUT"):
            config.heartbeat_timeout = math.inf
        return os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0] or None

    def name(self) -> str:
        return "gloo"

    def getBackendName(self) -> str:
        """What C++ calls. On hearing this name, DDP's logger looks for Gloo's own object."""
        if not self._has_gloo:
            self._has_gloo = True
            private.add_idle_gloo(self)
        return "gloo"

    def _profiled(self, name: str, outputs: list[Tensor], calls: list[Any]) -> Any:
        """Gloo's titles and the inputs' shapes. A separate input is the second argument."""
        if not private.is_profiling():
            return super()._profiled(name, outputs, calls)
        inputs = [each for args in calls for each in args[1:2] if isinstance(each, Tensor)]
        if name == "recv" and calls[0][1] is None:
            name = "recvAnySource"
        return private.profiled_as_async(f"gloo:{name}", inputs or outputs)

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """As on Gloo, only rank 0's `timeout` counts. Errors begin with the words of Gloo's."""
        rank, started = self.rank(), monotonic()
        try:
            super().monitored_barrier(None if rank else timeout)
        except CommunicationError as error:
            if rank:
                text = (
                    f"Rank {rank} successfully reached monitoredBarrier, but received errors while"
                    " waiting for send/recv from rank 0"
                )
            else:
                text = f"{_name(error.ranks, wait_all_ranks)} failed to pass monitoredBarrier"
                if timeout is not None and monotonic() - started >= timeout.total_seconds():
                    text = f"Rank 0 timed out in monitoredBarrier. {text}"
            error.args = (f"{text}. {error}",)
            raise


def _name(ranks: Any, every: bool) -> str:
    if every and ranks:
        return f"Ranks {', '.join(map(str, ranks))}"
    return name_ranks(ranks[:1]).capitalize() if ranks else "A rank"
