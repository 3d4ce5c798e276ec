"""Where a server keeps its state: a set of records, which one server at a time may change."""

from typing import Protocol

FORMAT_VERSION = 1
Records = dict[bytes, bytes]
Changes = dict[bytes, bytes | None]
"""`None` deletes a record."""


class Storage(Protocol):
    """Every method blocks, and raises `RendezvousError` with the reason if it fails."""

    def read(self) -> Records:
        """Changes nothing, so that a state which is refused stays as it was."""

    def acquire(self) -> Records | None:
        """Become the active server, and return the records; or `None` while another is."""

    def renew(self) -> None:
        """Stay the active server. Called twice a second, on another thread than `write`."""

    def write(self, changes: Changes) -> None:
        """Make all of the changes or none, durably. Fails unless this is the active server."""

    def release(self) -> None:
        """Let another server take over. Raises nothing."""


def check_version(version: int) -> str | None:
    """Why a state of this version cannot be used, if it cannot."""
    if version == FORMAT_VERSION:
        return None
    age = "a newer" if version > FORMAT_VERSION else "an older"
    return f"{age} ringcomm wrote it, in format {version}, and this one reads {FORMAT_VERSION}"
