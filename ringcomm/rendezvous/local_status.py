"""How `ringcomm status` finds this user's jobs on this machine, with no address and no token.

Each rank listens on a local socket in Linux's abstract namespace, which the kernel lists and which
ends with the process. The rank passes a question on to its server, and returns only what concerns
its own job. Both ends check that the other runs as the same user.
"""

import asyncio
import contextlib
import hashlib
import re
import secrets
from collections import defaultdict

from ringcomm.errors import ConfigurationError, DistributedError, ProtocolError, RendezvousError
from ringcomm.rendezvous.socket_client import SocketClient
from ringcomm.support import system
from ringcomm.transport.channel import Channel, Message
from ringcomm.transport.handshake import Credentials
from ringcomm.transport.listener import Listener

_ASKED = 4
"""So many ranks of a job are asked at once, since any of them may be too busy to answer."""
_SECONDS = 2.0


def _prefix() -> str:
    return f"status-{system.user_id()}-"


async def serve(client: SocketClient, name: str) -> None:
    """Answer for the job with that name, until cancelled."""

    async def answer(channel: Channel, question: Message) -> bool:
        if not system.same_user(channel.sock):
            raise PermissionError("another user asks for this job's status")
        if type(stacks_of := question.get("stacks_of")) not in (int, type(None)):
            raise ProtocolError("a question about the status cannot be read")
        try:
            jobs = await client.request("status", name=name, stacks_of=stacks_of)
            await channel.send({"jobs": [job | {"address": str(client.address)} for job in jobs]})
        except RendezvousError as error:
            await channel.send({"error": str(error)})
        return False

    if not system.HAS_LOCAL_ADDRESSES:
        return
    job = hashlib.blake2b(repr((client.server_ip, client.address.port, name)).encode()).hexdigest()
    with contextlib.suppress(OSError), system.local_socket() as sock:  # the job can do without
        sock.bind(system.local_address(f"{_prefix()}{job[:16]}-{secrets.token_hex(8)}"))
        sock.listen()
        listener = Listener(sock, Credentials(), answer)
        try:
            await asyncio.Event().wait()
        finally:
            await listener.close()


def find() -> list[list[str]]:
    """For each job, the names of its ranks' sockets. Another user may have taken any name."""
    if not system.HAS_LOCAL_ADDRESSES:
        raise ConfigurationError("only on Linux can jobs be found: give the server's address")
    jobs: defaultdict[str, set[str]] = defaultdict(set)
    table = system.local_sockets()
    for name, job in re.findall(rf" @ringcomm-({_prefix()}(\w+)-\w+)$", table, re.MULTILINE):
        jobs[job].add(name)
    return [sorted(names) for _, names in sorted(jobs.items())]


async def ask(names: list[str], stacks_of: int | None = None) -> list[Message]:
    """The first answer of these ranks. Raises `RendezvousError` if they run but have none."""
    async with contextlib.AsyncExitStack() as stack:
        channels: list[Channel] = []
        for name in names:
            with contextlib.suppress(OSError):  # it has ended
                channel = await Channel.open(system.local_socket(), system.local_address(name))
                stack.callback(channel.close)
                channels += [channel] * system.same_user(channel.sock)
            if len(channels) == _ASKED:
                break
        tasks = [asyncio.create_task(_ask_rank(channel, stacks_of)) for channel in channels]
        trouble = None
        try:
            for answering in asyncio.as_completed(tasks):
                match await answering:
                    case {"jobs": [*jobs]}:
                        return jobs
                    case {"error": str(text)}:
                        trouble = text
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
    if trouble:
        raise RendezvousError(trouble)
    return []


async def _ask_rank(channel: Channel, stacks_of: int | None) -> Message:
    whose = f"the job of pid {system.process_at(channel.sock)} cannot be shown"
    try:
        async with asyncio.timeout(_SECONDS):
            await Credentials().introduce(channel, "")
            await channel.send({"stacks_of": stacks_of})
            answer = await channel.receive()
    except TimeoutError:
        return {"error": f"{whose}: that process or its server is stopped, or holds the GIL"}
    except DistributedError as error:
        return {"error": f"{whose}: {error}"}
    except OSError:  # it has left its job
        return {}
    return {"error": f"{whose}: {answer['error']}"} if "error" in answer else answer
