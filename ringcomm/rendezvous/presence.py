"""Finding out whether a member with no connection has died. A reset alone proves nothing."""

import asyncio

from ringcomm.support import system
from ringcomm.transport.address import Address, is_loopback
from ringcomm.transport.channel import Channel, Message
from ringcomm.transport.interface import is_literal

_DIAL_SECONDS = 0.1


async def is_listening(contact: Message, patience: int) -> bool | None:
    """Whether the member's own listener is still there; `None` if this host cannot tell."""
    is_here = contact.get("host") == system.host_identity()
    try:
        async with asyncio.timeout(patience * _DIAL_SECONDS):
            match contact.get("ip") or "127.0.0.1", contact.get("port"), contact.get("local"):
                case str(host), int(port), _ if is_here or not _is_loopback(host):
                    channel = await Channel.dial(Address(host, port))
                case _, None, str(name) if is_here:
                    channel = await Channel.open(system.local_socket(), system.local_address(name))
                case _:
                    return None
    except ConnectionRefusedError:
        return False
    except (OSError, ValueError, OverflowError):
        return None
    channel.close()
    return True


def _is_loopback(host: str) -> bool:
    return is_loopback(host) if is_literal(host) else host == "localhost"
