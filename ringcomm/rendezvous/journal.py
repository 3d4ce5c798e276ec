"""The stored form of a server's state, and which of its records have changed.

Keys and values are msgpack. Changing any of this needs a new `storage.FORMAT_VERSION`.

    ["header"]            how many servers and writes the state has seen, and a checksum of the rest
    ["session", id]       a member, and what it has not acknowledged
    ["job", name]         a running job, with its ranks
    ["store", name, key]  a value in that job's store
    ["launch", name]      what the agents of one `ringcomm run` share
"""

import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgpack

from ringcomm.errors import RendezvousError
from ringcomm.rendezvous import commands
from ringcomm.rendezvous.agents import Launch
from ringcomm.rendezvous.backlog import Backlog
from ringcomm.rendezvous.commands import Command, Repeatable, Reply
from ringcomm.rendezvous.job import Job
from ringcomm.rendezvous.member import Member
from ringcomm.rendezvous.state import ServerState
from ringcomm.rendezvous.storage import Changes, Records

_HEADER = msgpack.packb(["header"])


class Journal:
    def __init__(self, state: ServerState, records: Records) -> None:
        """Fills the empty `state`. Raises `RendezvousError` if the records are damaged."""
        self._state = state
        self.backlogs: dict[int, Backlog] = {}
        self.epoch, self.writes = 1, 0
        self.has_changes = self._is_new = True
        self._sessions: set[int] = set()
        self._names: set[str] = set()
        self._keys: set[tuple[Job, str]] = set()
        self._stored_jobs: dict[str, Job] = {}
        self._stored_launches: set[str] = set()
        self._sums = {key: _sum(key, value) for key, value in records.items() if key != _HEADER}
        self._total = sum(self._sums.values())
        try:
            if records:
                self._restore(records)
        except (ValueError, TypeError, LookupError) as error:
            raise RendezvousError(f"it is damaged ({error!r})") from None

    def _restore(self, records: Records) -> None:
        state, header = self._state, msgpack.unpackb(records[_HEADER])
        if header["checksum"] != self._total:
            raise ValueError("its records do not match their checksum")
        self.epoch, self.writes = header["epoch"] + 1, header["writes"]
        kinds: defaultdict[str, list[list[Any]]] = defaultdict(list)
        for key, value in records.items():
            kind, *subject = msgpack.unpackb(key)
            kinds[kind].append([*subject, msgpack.unpackb(value)])
        known: dict[int, Member] = {}

        def member(saved: dict[str, Any]) -> Member:
            """Several records may hold one member. The first to be read is the newest."""
            return known.get(saved["id"]) or known.setdefault(saved["id"], Member.restore(saved))

        for name, saved in kinds["job"]:
            job = self._stored_jobs[name] = Job.restore(name, saved, member, self.epoch << 40)
            state.adopt(job)
        for name, key, value in kinds["store"]:
            self._stored_jobs[name].store.restore(key, value)
        for id, saved in sorted(kinds["session"], key=lambda record: record[0]):
            if saved["member"]:
                state.members[id] = member(saved["member"])
            job_of = state.job_of(id)
            self.backlogs[id] = Backlog(saved["key"], self.epoch << 40)
            self.backlogs[id].restore(saved["backlog"], job_of.roster if job_of else None)
        for name, saved in kinds["launch"]:
            state.agents.launches[name] = Launch.restore(saved, member)
            self._stored_launches.add(name)

    def note_session(self, id: int) -> None:
        self._sessions.add(id)
        self.has_changes = True

    def note(self, command: Command, replies: list[Reply]) -> None:
        """Record what the command that was just applied has changed."""
        state = self._state
        self._sessions.update(each.member for each in replies if not isinstance(each, Repeatable))
        self._names.update(job.name for job in state.touched)
        if isinstance(command, commands.Hidden):
            self._sessions.add(command.member)
        if isinstance(command, commands.StoreAccess) and not command.repeatable:
            job = state.job_of(command.member)
            assert job
            self._keys.add((job, command.key))
        # An answer that changes nothing still takes a write, in which a deposed server fails.
        answers = any(each.message and "id" in each.message for each in replies)
        self.has_changes |= bool(answers or self._sessions or self._names)

    def take_changes(self) -> Changes:
        """The records that differ from those last taken, with `None` for each that is to go."""
        changes: Changes = {}
        for subject, value in self._records():
            key = msgpack.packb(subject)
            data = None if value is None else msgpack.packb(value)
            self._total -= self._sums.pop(key, 0)
            changes[key] = data
            if data is not None:
                self._sums[key] = _sum(key, data)
                self._total += self._sums[key]
        if changes or self._is_new:
            self.writes += 1
            header = {"epoch": self.epoch, "writes": self.writes, "checksum": self._total}
            changes[_HEADER] = msgpack.packb(header)
        self._sessions, self._names, self._keys = set(), set(), set()
        self.has_changes = self._is_new = False
        return changes

    def _records(self) -> Iterator[tuple[list[Any], Any]]:
        state = self._state
        for name in self._names:
            job, stored = state.running(name), self._stored_jobs.pop(name, None)
            if stored and stored is not job:
                changed = (key for each, key in self._keys if each is stored)
                yield from ((["store", name, key], None) for key in {*stored.store, *changed})
            if job:
                self._stored_jobs[name] = job
            if job or stored:
                yield ["job", name], job and job.save()
        for each, key in self._keys:
            if each is self._stored_jobs.get(each.name):
                yield ["store", each.name, key], each.store.value(key)
        for id in self._sessions:
            backlog, member = self.backlogs.get(id), state.members.get(id)
            saved = member and member.save()
            yield (
                ["session", id],
                backlog and {"key": backlog.key, "member": saved, "backlog": backlog.save()},
            )
        launches = state.agents.launches
        yield from ((["launch", name], None) for name in self._stored_launches - launches.keys())
        self._stored_launches = set(launches)
        for name, launch in launches.items():
            if launch.has_changed or self._names:
                launch.has_changed = False
                yield ["launch", name], launch.save()


def _sum(key: bytes, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(key))
