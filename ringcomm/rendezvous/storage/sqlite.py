"""A server's state in an SQLite file. The active server is the one that holds the file's lock."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from ringcomm.errors import RendezvousError
from ringcomm.rendezvous.storage import FORMAT_VERSION, Changes, Records, check_version

APPLICATION_ID = int.from_bytes(b"RING")
_LOCK_SECONDS = 1.0
"""How long to wait for the lock of a server that is just ending."""


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        reasons = {
            sqlite3.SQLITE_BUSY: "another server is using it",
            sqlite3.SQLITE_NOTADB: "it is not a ringcomm state, or it is damaged",
            sqlite3.SQLITE_CORRUPT: f"it is damaged ({error})",
        }
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        raise RendezvousError(reasons.get(code, str(error))) from None
    except OSError as error:
        raise RendezvousError(error.strerror) from None


class SqliteStorage:
    def __init__(self, path: str) -> None:
        self._path = Path(path).absolute()
        self._database: sqlite3.Connection | None = None

    def read(self) -> Records:
        with _explained():
            if not self._path.exists():
                return {}
            uri = f"{self._path.as_uri()}?mode=ro"
            with contextlib.closing(
                sqlite3.connect(uri, timeout=_LOCK_SECONDS, uri=True)
            ) as database:
                return _read(database)

    def acquire(self) -> Records:
        with _explained():
            with contextlib.suppress(FileExistsError):  # the store's values are not for other users
                os.close(os.open(self._path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
            self._database = database = sqlite3.connect(
                self._path, timeout=_LOCK_SECONDS, isolation_level=None, check_same_thread=False
            )
            database.execute("PRAGMA locking_mode = EXCLUSIVE")
            database.execute("PRAGMA synchronous = FULL")
            with database:
                database.execute("BEGIN EXCLUSIVE")
                if not (records := _read(database)):
                    database.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                    database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
                    database.execute(
                        "CREATE TABLE IF NOT EXISTS records (key BLOB PRIMARY KEY, value BLOB)"
                    )
            database.execute("PRAGMA journal_mode = WAL")
            return records

    def renew(self) -> None:
        """The lock lasts as long as the process."""

    def write(self, changes: Changes) -> None:
        assert self._database
        kept = [(key, value) for key, value in changes.items() if value is not None]
        deleted = [(key,) for key, value in changes.items() if value is None]
        with _explained(), self._database as database:
            database.execute("BEGIN")
            database.executemany("INSERT OR REPLACE INTO records VALUES (?, ?)", kept)
            database.executemany("DELETE FROM records WHERE key = ?", deleted)

    def release(self) -> None:
        if self._database:
            self._database.close()
            self._database = None


def _read(database: sqlite3.Connection) -> Records:
    def one(query: str) -> int:
        return int(database.execute(query).fetchone()[0])

    application = one("PRAGMA application_id")
    if not (application or one("SELECT count(*) FROM sqlite_master")):
        return {}
    if application != APPLICATION_ID:
        raise RendezvousError("it is another program's database")
    if reason := check_version(one("PRAGMA user_version")):
        raise RendezvousError(reason)
    if (verdict := database.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
        raise RendezvousError(f"it is damaged ({' '.join(verdict.split())})")
    rows = database.execute(
        "SELECT CAST(key AS BLOB), CAST(ifnull(value, '') AS BLOB) FROM records"
    )
    return dict(rows)
