"""Standing in for Gloo: groups that torch would give to Gloo are ringcomm's, under Gloo's name."""

import functools
import logging
import os

import torch.distributed as dist

from ringcomm.support import system
from ringcomm.torch import private
from ringcomm.torch.factory import AS_GLOO, preload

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


def takes_over(backend: str) -> bool:
    return bool(_install.cache_info().currsize) and _replaces(backend)


@functools.cache
def _install() -> None:
    private.redirect_groups(_replaces, AS_GLOO)
    system.at_fork(before=preload)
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
