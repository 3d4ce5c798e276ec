"""The "ringcomm" backend of `torch.distributed`.

Installing the package registers it. Importing this module does too, for where torch's loading of
plug-ins is turned off.
"""

import os

import torch.distributed as dist

from ringcomm.config.checks import parse_flag, parse_setting
from ringcomm.torch.elastic import join_late, regroup
from ringcomm.torch.gloo import VARIABLE, replace_gloo
from ringcomm.torch.group import ProcessGroupRingcomm, create

__all__ = ["ProcessGroupRingcomm", "create", "regroup", "replace_gloo"]

dist.Backend.register_backend("ringcomm", create, True, ["cpu", "cuda"])
for _variable, _action in (VARIABLE, replace_gloo), ("RINGCOMM_LATE", join_late):
    if parse_setting(_variable, os.environ.get(_variable) or "0", parse_flag):
        _action()
