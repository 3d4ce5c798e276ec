"""Tensors in GPU memory: over NCCL or RCCL where they can go, through host memory otherwise.

`routing` prepares a call whose arguments hold GPU tensors. The ranks agree on it over their own
links (`bridge`), and each then hands it to a thread (`worker`), which alone touches the GPU. That
runs one of the library's `collectives`, or the copies that `staging` needs. `messages` concern two
ranks only. Their two `ends` go through the states in `point_to_point`.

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
