"""A server's state in etcd. The active server is the one whose lease holds the key `active`.

Every write is a transaction on that key, so a server that has been deposed can change nothing.
etcd takes 128 operations and 1.5 MiB in a transaction, and one change may need more. So changes are
appended to a log, in pieces, and count once `head` includes their last piece. When the log has
grown long, all records are appended afresh and the pieces before them are deleted.

    PREFIX/active       the active server's lease
    PREFIX/head         JSON: the format's version, and the log's first piece and its end
    PREFIX/log/NUMBER   pieces of a stream of msgpack maps, from key to value or nil
"""

import base64
import contextlib
import json
import time
from typing import Any

import msgpack
import requests
from etcd3gw.client import Etcd3Client
from etcd3gw.exceptions import Etcd3Exception

from ringcomm.config import TlsFiles
from ringcomm.errors import ConfigurationError, RendezvousError
from ringcomm.rendezvous.storage import FORMAT_VERSION, Changes, Records, check_version
from ringcomm.support import limits
from ringcomm.transport.address import Address

LEASE_SECONDS = 3
_REQUEST_SECONDS = 2.0
_PIECE = limits.MIB
_PIECES_READ = 64
_LONG_LOG = 1024
"""The log is written afresh once its changes are this many, and outweigh the records themselves."""
_WRITE_COST = limits.KIB
"""What a change counts for beside its bytes, so that tiny ones add up too."""


def _encode(data: str | bytes) -> str:
    return base64.b64encode(data.encode() if isinstance(data, str) else data).decode()


class _Cluster:
    """Asks whichever of etcd's members answers. For one thread at a time."""

    def __init__(self, addresses: list[Address], tls: TlsFiles | None) -> None:
        self._session = session = requests.Session()
        session.trust_env = False
        if tls:
            session.verify = tls.ca or True
            session.cert = tls.cert and (tls.cert, tls.key or tls.cert)
        scheme = "https" if tls else "http"
        self._clients = [
            Etcd3Client(*each, scheme, timeout=_REQUEST_SECONDS, api_path="/v3/", session=session)
            for each in addresses
        ]

    def ask(self, path: str, request: dict[str, Any], *, repeatable: bool = True) -> Any:
        for _ in self._clients[: None if repeatable else 1]:
            client = self._clients[0]
            try:
                return client.post(client.get_url(path), json=request)
            except (Etcd3Exception, requests.RequestException) as error:
                self._clients.append(self._clients.pop(0))
                reason = getattr(error, "detail_text", None) or repr(error)
                trouble = f"etcd at {client.host}:{client.port} failed: {reason}"
        raise RendezvousError(trouble)

    def close(self) -> None:
        self._session.close()


class EtcdStorage:
    def __init__(self, location: str, tls: TlsFiles | None) -> None:
        """`location` is `HOST:PORT[,HOST:PORT...]/PREFIX`."""
        hosts, _, prefix = location.partition("/")
        if not prefix.strip("/"):
            raise ConfigurationError(
                "a state in etcd needs a prefix: write etcd://HOST:PORT/PREFIX"
            )
        self._prefix = f"/{prefix.strip('/')}/"
        addresses = Address.parse_all(hosts, 2379)
        self._cluster, self._renewals = _Cluster(addresses, tls), _Cluster(addresses, tls)
        self._lease: str | None = None
        self._renewed = 0.0
        self._records: Records = {}
        self._first = self._end = self._size = self._appended = 0

    def _key(self, name: str | int) -> str:
        return _encode(self._prefix + (name if isinstance(name, str) else f"log/{name:016x}"))

    def read(self) -> Records:
        everything = {"key": self._key(""), "range_end": _encode(self._prefix[:-1] + "0")}
        answer = self._cluster.ask("/kv/range", everything | {"keys_only": True})
        revision = answer["header"]["revision"]
        keys = {each["key"] for each in answer.get("kvs", ())} - {self._key("active")}
        self._records, self._first, self._end, self._appended = {}, 0, 0, 0
        if self._key("head") in keys:
            self._read_log(revision)
        elif keys:
            raise RendezvousError("that prefix holds another program's keys, or has lost its head")
        self._size = sum(len(key) + len(value) for key, value in self._records.items())
        return dict(self._records)

    def _values(self, revision: str, **span: str) -> list[bytes]:
        answer = self._cluster.ask("/kv/range", {"revision": revision, **span})
        return [base64.b64decode(each.get("value", "")) for each in answer.get("kvs", ())]

    def _read_log(self, revision: str) -> None:
        try:
            head = json.loads(self._values(revision, key=self._key("head"))[0])
            reason = check_version(head["ringcomm"])
        except (ValueError, TypeError, LookupError):
            reason = "that prefix holds another program's keys, or its head is damaged"
        if reason:
            raise RendezvousError(reason)
        log, fed, applied = msgpack.Unpacker(max_buffer_size=0), 0, 0
        try:
            self._first, self._end = head["first"], head["end"]
            for start in range(self._first, self._end, _PIECES_READ):
                stop = min(start + _PIECES_READ, self._end)
                pieces = self._values(revision, key=self._key(start), range_end=self._key(stop))
                if len(pieces) != stop - start:
                    raise ValueError("a piece of its log is missing")
                log.feed(b"".join(pieces))
                fed += sum(map(len, pieces))
                self._appended += sum(len(piece) + _WRITE_COST for piece in pieces)
                for changes in log:
                    self._apply(changes)
                    applied = log.tell()
            if self._end > self._first and (not self._records or applied < fed):
                raise ValueError("its log cannot be read")
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise RendezvousError(f"it is damaged ({error!r})") from None

    def _apply(self, changes: Changes) -> None:
        for key, value in changes.items():
            if (old := self._records.pop(key, None)) is not None:
                self._size -= len(key) + len(old)
            if value is not None:
                self._records[key] = value
                self._size += len(key) + len(value)

    def acquire(self) -> Records | None:
        active = self._key("active")
        if self._cluster.ask("/kv/range", {"key": active}).get("kvs"):
            return None
        self._renewed = time.monotonic()
        self._lease = lease = self._cluster.ask("/lease/grant", {"TTL": LEASE_SECONDS})["ID"]
        claim = {
            "compare": [{"key": active, "target": "CREATE", "create_revision": 0}],
            "success": [{"request_put": {"key": active, "value": _encode(lease), "lease": lease}}],
        }
        if not self._cluster.ask("/kv/txn", claim).get("succeeded"):
            self.release()
            return None
        if not (records := self.read()):
            self._transact([self._put_head(0, 0)])  # so that no piece is ever without a head
        return records

    def renew(self) -> None:
        if not (lease := self._lease):
            return
        try:
            answer = self._renewals.ask("/lease/keepalive", {"ID": lease})
        except RendezvousError:
            if time.monotonic() > self._renewed + LEASE_SECONDS:
                raise
            return
        if "result" in answer and int(answer["result"].get("TTL", 0)) <= 0:
            raise RendezvousError("its lease has expired")
        self._renewed = time.monotonic()

    def write(self, changes: Changes) -> None:
        if not changes:
            self._transact([])
            return
        self._apply(changes)
        data, first, last_steps = msgpack.packb(changes), self._first, []
        self._appended += len(data) + _WRITE_COST
        if self._appended > 2 * self._size + _LONG_LOG * _WRITE_COST:
            data, first, self._appended = msgpack.packb(self._records), self._end, self._size
            span = {"key": self._key(0), "range_end": self._key(first)}
            last_steps.append({"request_delete_range": span})
        end = self._end
        for start in range(0, len(data), _PIECE):
            piece = {"key": self._key(end), "value": _encode(data[start : start + _PIECE])}
            end += 1
            steps: list[dict[str, Any]] = [{"request_put": piece}]
            if start + _PIECE >= len(data):
                steps += self._put_head(first, end), *last_steps
            self._transact(steps)
        self._first, self._end = first, end

    def _put_head(self, first: int, end: int) -> dict[str, Any]:
        head = json.dumps({"ringcomm": FORMAT_VERSION, "first": first, "end": end})
        return {"request_put": {"key": self._key("head"), "value": _encode(head)}}

    def _transact(self, steps: list[dict[str, Any]]) -> None:
        """Never repeated: an attempt that seemed to fail could land after the next one."""
        held = {"key": self._key("active"), "target": "VALUE", "value": _encode(self._lease or "")}
        request = {"compare": [held], "success": steps}
        if not self._cluster.ask("/kv/txn", request, repeatable=False).get("succeeded"):
            raise RendezvousError("its lease has expired")

    def release(self) -> None:
        lease, self._lease = self._lease, None
        if lease:
            with contextlib.suppress(RendezvousError):  # then it expires
                self._cluster.ask("/lease/revoke", {"ID": lease})
        self._cluster.close()
        self._renewals.close()
