"""The group that takes Gloo's place: Gloo's name, and those of its ways that programs can see."""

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
from ringcomm.torch.runtime import Runtime

private.add_wrapper_file(__file__)
_HALF_REPLACED = (
    "This rank has ringcomm in Gloo's place. If another has not, that is why: set"
    " RINGCOMM_REPLACE_GLOO=1, or call replace_gloo(), on every rank or on none"
)


@private.uncompiled
class GlooStandIn(ProcessGroupRingcomm):
    _has_gloo = False
    _raw = _sends_wait = _stages_alone = True

    def _join(self, options: Any) -> Runtime:
        try:
            return super()._join(options)
        except (dist.DistStoreError, dist.DistNetworkError) as error:
            error.args = (f"{error}. {_HALF_REPLACED}",)
            raise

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
