"""What `import torch` runs, through the `torch.backends` entry point.

An exception here would break torch for the whole environment. So this file is installed on its own,
as `_ringcomm_autoload`, and loads nothing of ringcomm until a process group is asked for.
"""

import logging
from typing import Any


def _create(options: Any, backend_options: Any) -> Any:
    from ringcomm.torch import create

    return create(options, backend_options)


def register() -> None:
    try:
        import torch.distributed as dist

        if dist.is_available():
            dist.Backend.register_backend("ringcomm", _create, True, ["cpu", "cuda"])
    except Exception:
        logging.getLogger("ringcomm").debug("torch did not take the backend", exc_info=True)
