"""The "ringcomm" backend of `torch.distributed`.

Installing the package registers it. Importing this module does too, for where torch's loading of
plug-ins is turned off.
"""

import torch.distributed as dist

from ringcomm.torch.group import ProcessGroupRingcomm, create

__all__ = ["ProcessGroupRingcomm", "create"]

dist.Backend.register_backend("ringcomm", create, True, ["cpu", "cuda"])
