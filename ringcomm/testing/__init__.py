"""Help for testing distributed code in one process."""

from ringcomm.testing.local import local_groups

__all__ = ["local_groups"]
