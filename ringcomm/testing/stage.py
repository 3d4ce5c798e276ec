"""Keeps `Killed` importable from the module that first defined it."""

from ringcomm.testing.cluster import Killed

__all__ = ["Killed"]
