"""Help for testing distributed code in one process."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ringcomm.testing.cluster import Killed
    from ringcomm.testing.local import local_groups
    from ringcomm.testing.simulation import Simulation

__all__ = ["Killed", "Simulation", "local_groups"]

# Loaded on first use: pytest imports this package in every project that has ringcomm installed.
_MODULES = {"Killed": "cluster", "Simulation": "simulation", "local_groups": "local"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
