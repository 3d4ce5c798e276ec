"""Finding out whether a member with no connection has died. A reset alone proves nothing."""

import asyncio
import contextlib

from ringcomm.support import system
from ringcomm.transport.address import Address, is_loopback
from ringcomm.transport.channel import Channel, Message
from ringcomm.transport.interface import is_literal

_DIAL_SECONDS = 0.1


def is_here(contact: Message) -> bool:
    return contact.get("host") == system.host_identity()


async def is_listening(contact: Message, patience: int) -> bool | None:
    """Whether the member's own listener is still there; `None` if this host cannot tell."""
    try:
        async with asyncio.timeout(patience * _DIAL_SECONDS):
            channel = await _dial(contact)
    except ConnectionRefusedError:
        return False
    except (OSError, ValueError, OverflowError):
        return None
    channel.close()
    return True


async def is_mute(contact: Message) -> bool:
    """Whether its listener sends no greeting, as when its process is stopped or holds the GIL."""
    with contextlib.suppress(OSError, ValueError, OverflowError):
        try:
            async with asyncio.timeout(_DIAL_SECONDS):
                with contextlib.closing(await _dial(contact)) as channel:
                    await channel.read(1)
        except TimeoutError:
            return True
    return False


async def _dial(contact: Message) -> Channel:
    here = is_here(contact)
    match contact.get("ip") or "127.0.0.1", contact.get("port"), contact.get("local"):
        case str(host), int(port), _ if here or not _is_loopback(host):
            return await Channel.dial(Address(host, port))
        case _, None, str(name) if here:
            return await Channel.open(system.local_socket(), system.local_address(name))
    raise OSError("it has no listener that this host can dial")


def _is_loopback(host: str) -> bool:
    return is_loopback(host) if is_literal(host) else host == "localhost"
