"""The "ringcomm" backend of `torch.distributed`.

Installing the package registers it. Importing this module does too, for where torch's loading of
plug-ins is turned off. The engine is loaded with the first group, since many processes make none.
"""

import os
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from ringcomm.config.checks import parse_flag, parse_setting
from ringcomm.torch.elastic import join_late, regroup
from ringcomm.torch.factory import create, group_type, serves
from ringcomm.torch.gloo import VARIABLE, replace_gloo

if TYPE_CHECKING:
    from ringcomm.torch.group import ProcessGroupRingcomm
else:

    def __getattr__(name: str) -> Any:
        if name != "ProcessGroupRingcomm":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return group_type(None)


__all__ = ["ProcessGroupRingcomm", "create", "regroup", "replace_gloo", "serves"]

dist.Backend.register_backend("ringcomm", create, True, ["cpu", "cuda"])
for _variable, _action in (VARIABLE, replace_gloo), ("RINGCOMM_LATE", join_late):
    if parse_setting(_variable, os.environ.get(_variable) or "0", parse_flag):
        _action()
