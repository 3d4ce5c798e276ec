"""Help for testing distributed code in one process."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ringcomm.testing.local import local_groups
    from ringcomm.testing.simulation import Simulation
    from ringcomm.testing.stage import Killed

__all__ = ["Killed", "Simulation", "local_groups"]

# Loaded on first use: pytest imports this package in every project that has ringcomm installed.
_HOMES = {"Killed": "stage", "Simulation": "simulation", "local_groups": "local"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
