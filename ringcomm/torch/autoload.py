"""What `import torch` runs, through the `torch.backends` entry point.

An exception here would break torch for the whole environment. So this file is installed on its own,
as `_ringcomm_autoload`, and loads nothing of ringcomm until a process group is asked for, unless
a variable asks for a change to torch.
"""

import importlib
import logging
import os
from typing import Any

_VARIABLES = ["RINGCOMM_REPLACE_GLOO", "RINGCOMM_LATE"]
"""Importing `ringcomm.torch` acts on these."""


def _create(options: Any, backend_options: Any) -> Any:
    from ringcomm.torch import create

    return create(options, backend_options)


def register() -> None:
    asked = any(os.environ.get(name, "") not in ("", "0") for name in _VARIABLES)
    try:
        import torch.distributed as dist

        if dist.is_available():
            dist.Backend.register_backend("ringcomm", _create, True, ["cpu", "cuda"])
            if asked:
                importlib.import_module("ringcomm.torch")
    except Exception:
        level = logging.WARNING if asked else logging.DEBUG
        logging.getLogger("ringcomm").log(level, "torch did not take the backend", exc_info=True)
