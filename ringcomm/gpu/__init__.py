"""Tensors in GPU memory: over NCCL or RCCL where they can go, through host memory otherwise.

`routing` takes a call whose arguments hold GPU tensors. The ranks agree on it over their own links
(`bridge`), and each then hands a *job* to a thread (`worker`), which alone touches the GPU. A job
runs one of the library's `collectives`, or the copies that `staging` needs. Point-to-point
`messages` concern two ranks only: their bytes go as `parcels`, which a `courier` keeps track of,
and which take `turns`.

Importing this module does not import torch; importing any other here does.
"""

import importlib

from ringcomm.config import Backend
from ringcomm.errors import ConfigurationError


def require(backend: Backend) -> None:
    """Raise `ConfigurationError` unless this process can use the library. May take seconds."""
    try:
        importlib.import_module("torch")
    except ImportError as error:
        raise ConfigurationError(
            f"Backend.{backend.name} needs torch, which cannot be imported ({error}):"
            " pip install 'ringcomm[torch]'"
        ) from error
    from ringcomm.gpu import hardware

    if missing := hardware.current.lacks(backend):
        raise ConfigurationError(f"Backend.{backend.name} needs {missing}")
