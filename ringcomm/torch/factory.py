"""Making the groups that torch asks for, and telling them from those of other backends."""

import contextlib
import gc
import importlib
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from ringcomm.errors import DistributedError
from ringcomm.torch import private
from ringcomm.torch.errors import translate

if TYPE_CHECKING:
    from ringcomm.torch.group import ProcessGroupRingcomm

_ENGINE = "ringcomm.torch.stand_in"
AS_GLOO = object()
"""As a group's `backend_options`, asks for Gloo's name and ways."""


def preload() -> None:
    """Import all that any rank needs, so that the ranks forked from this process need not."""
    with contextlib.suppress(ImportError):  # the engine can do without uvloop
        _load(_ENGINE, "ringcomm.rendezvous.server", "uvloop")


def _load(*modules: str) -> None:
    """Import with the garbage collector off.

    The many new objects would set off a collection of all of torch's, which takes longer than the
    import does. None of them is garbage.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        for name in modules:
            importlib.import_module(name)
    finally:
        if was_enabled:
            gc.enable()


def group_type(backend_options: object) -> "type[ProcessGroupRingcomm]":
    _load(_ENGINE)
    from ringcomm.torch.group import ProcessGroupRingcomm
    from ringcomm.torch.stand_in import GlooStandIn

    return GlooStandIn if backend_options is AS_GLOO else ProcessGroupRingcomm


def create(options: Any, backend_options: object) -> "ProcessGroupRingcomm":
    """Make a group for torch. A subgroup of our default group needs no communication."""
    private.add_kernels()
    parent = dist.group.WORLD if options.global_ranks_in_group else None
    try:
        return group_type(backend_options)(options, parent)
    except DistributedError as error:
        raise translate(error) from None


def serves(group: dist.ProcessGroup | None = None) -> bool:
    """Whether ringcomm carries `group`, or the default group, under whichever name.

    It is `False` if there is no default group, or if this rank is not a member of `group`.
    """
    return isinstance(dist.group.WORLD if group is None else group, group_type(None))
