"""Going on after a rank has been lost, and taking in its replacement."""

import functools
import inspect
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import HashStore

from ringcomm.errors import DistributedError, NotInitializedError
from ringcomm.torch import gloo, private
from ringcomm.torch.errors import translate
from ringcomm.torch.factory import serves
from ringcomm.torch.store import JobStore


def regroup(
    min_size: int = 1, *, exclude: Iterable[int] = (), timeout: float | None = None
) -> None:
    """Make the default group the surviving ranks, in their old order, and then any newcomers.

    Every living rank must call this, apart from those in `exclude`, which are left out. It waits
    until there are `min_size` ranks. All earlier groups are destroyed, so make subgroups, device
    meshes and `DistributedDataParallel` again.
    """
    old: Any = dist.group.WORLD
    if not serves():
        raise translate(NotInitializedError("regroup needs a default group that ringcomm serves"))
    runtime, backend = old._runtime, dist.get_backend()
    try:
        runtime.regroup(min_size, exclude, timeout)
    except DistributedError as error:
        raise translate(error) from None
    old._owns_runtime = bool(runtime.solo)
    dist.destroy_process_group()
    dist.init_process_group(
        backend,
        timeout=timedelta(seconds=old._comm.timeout),
        world_size=runtime.job.world_size,
        rank=runtime.job.rank,
        store=HashStore() if runtime.solo else JobStore(runtime),
    )


def join_late() -> None:
    """In a replacement rank, make the first `init_process_group` wait for the job's `regroup`.

    Left alone, torch would look for the store of the first ranks, or wait for them to join its own.
    """
    init, joined = dist.init_process_group, False

    @functools.wraps(init)
    def init_late(*args: Any, **kwargs: Any) -> None:
        nonlocal joined
        given = inspect.signature(init).bind(*args, **kwargs).arguments
        backend = given.get("backend") or "undefined"
        is_ours = "ringcomm" in private.backends_of(backend) or gloo.takes_over(backend)
        if is_ours and not joined:
            # The group takes its rank and size from the job, and torch reads them from the group.
            given.update(store=JobStore(None), init_method=None, rank=0, world_size=1)
        init(**given)
        joined |= isinstance(given.get("store"), JobStore)

    dist.init_process_group = dist.distributed_c10d.init_process_group = init_late
