"""Several hosts on one Linux machine: network namespaces joined by a bridge.

    with network(4, rate=GBIT) as hosts:
        subprocess.run([*hosts[0].prefix, "ringcomm", "serve", "--host", hosts[0].address])
        hosts[3].cut()

The bridge has a namespace of its own, so the machine's network and firewall are never involved,
and no host has a route to anywhere else. This needs root and iproute2.
"""

import contextlib
import functools
import json
import os
import secrets
import shutil
import signal
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

MBIT = 10**6
GBIT = 10**9
INTERFACE = "eth0"


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str
    switch: str
    """The bridge's namespace."""
    port: str
    """This host's interface on the bridge."""

    @property
    def prefix(self) -> list[str]:
        """Goes before a command to run it on this host. The command keeps the process id."""
        return ["ip", "netns", "exec", self.namespace]

    def endpoint(self, port: int) -> str:
        return f"[{self.address}]:{port}" if ":" in self.address else f"{self.address}:{port}"

    def cut(self) -> None:
        """Drop everything to and from this host, silently: its own interface stays up."""
        _batch("ip", self.switch, [f"link set dev {self.port} nomaster"])

    def heal(self) -> None:
        _batch("ip", self.switch, [f"link set dev {self.port} master switch0"])

    def bytes_sent(self) -> int:
        """All that this host has put on its link, headers included."""
        shown = _run("ip", "-n", self.namespace, "-json", "-stats", "link", "show", INTERFACE)
        return json.loads(shown)[0]["stats64"]["tx"]["bytes"]


@contextlib.contextmanager
def network(
    count: int, *, rate: int | None = None, flow_rate: int | None = None, ipv6: bool = False
) -> Iterator[list[Host]]:
    """Build `count` hosts. On leaving, remove them and kill whatever still runs on them.

    `rate` limits each host's link, each way, and `flow_rate` each TCP connection, both in bits
    per second. With `ipv6` the links have no IPv4 address.
    """
    name = f"ringcomm-{os.getpid()}-{secrets.token_hex(3)}"
    with contextlib.ExitStack() as stack:
        switch = stack.enter_context(_namespace(f"{name}-switch"))
        _batch("ip", switch, ["link add name switch0 up type bridge mcast_snooping 0"])
        hosts = []
        for index in range(count):
            address = f"fd00:77::{index + 1:x}" if ipv6 else f"10.77.0.{index + 1}"
            namespace = stack.enter_context(_namespace(f"{name}-{index}"))
            hosts.append(Host(namespace, address, switch, f"port{index}"))
            _plug_in(hosts[-1], ipv6)
            _shape(hosts[-1], rate, flow_rate, ipv6)
        yield hosts


@functools.cache
def available() -> bool:
    """Whether this process can build and shape hosts here."""
    if not (shutil.which("ip") and shutil.which("tc")):
        return False
    try:
        with network(1, rate=GBIT, flow_rate=GBIT):
            return True
    except RuntimeError:
        return False


@contextlib.contextmanager
def _namespace(name: str) -> Iterator[str]:
    try:
        _run("ip", "netns", "add", name)
        yield name
    finally:
        with contextlib.suppress(RuntimeError):  # it may never have been made
            for pid in _run("ip", "netns", "pids", name).split():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            _run("ip", "netns", "delete", name)


def _plug_in(host: Host, ipv6: bool) -> None:
    cable = f"type veth peer name {INTERFACE} netns {host.namespace}"
    _batch("ip", host.switch, [f"link add name {host.port} up master switch0 {cable}"])
    address = f"{host.address}/64 nodad" if ipv6 else f"{host.address}/24"
    commands = [
        f"link set dev {INTERFACE} addrgenmode none",
        f"address add {address} dev {INTERFACE}",
        f"link set dev {INTERFACE} up",
        "link set dev lo up",
    ]
    _batch("ip", host.namespace, commands)


def _shape(host: Host, rate: int | None, flow_rate: int | None, ipv6: bool) -> None:
    """A queue delays only what leaves it, so each way is shaped at its own end of the cable."""
    if rate:
        bucket = f"root handle 1: tbf rate {rate}bit burst 256kb latency 50ms"
        _batch("tc", host.namespace, [f"qdisc add dev {INTERFACE} {bucket}"])
        _batch("tc", host.switch, [f"qdisc add dev {host.port} {bucket}"])
    if flow_rate:
        _batch("tc", host.namespace, _flow_caps("parent 1:1" if rate else "root", flow_rate, ipv6))


def _flow_caps(parent: str, rate: int, ipv6: bool) -> list[str]:
    """Sort connections into 256 capped classes by the port of the end that dialled.

    Linux gives that end an even port, and a listener on port 0 an odd one. Two connections of
    one host share a class, and so a cap, one time in 256.
    """
    protocol, header = ("ipv6", "ip6") if ipv6 else ("ip", "ip")
    commands = [f"qdisc add dev {INTERFACE} {parent} handle 2: htb"]
    for index in range(256):
        where, name = f"dev {INTERFACE} parent 2:", f"2:{index + 1:x}"
        commands.append(f"class add {where} classid {name} htb rate {rate}bit quantum 65536")
        commands += [
            f"filter add {where} protocol {protocol} prio 1 u32"
            f" match {header} {end} {2 * index} 0x1ff flowid {name}"
            for end in ("sport", "dport")
        ]
    return commands


def _batch(program: str, namespace: str, commands: list[str]) -> None:
    _run(program, "-n", namespace, "-batch", "-", text="\n".join(commands) + "\n")


def _run(*command: str, text: str = "") -> str:
    # In a session of its own, so that a terminal's Ctrl-C cannot stop a removal half way.
    done = subprocess.run(
        command, input=text, capture_output=True, text=True, start_new_session=True
    )
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed: {done.stderr.strip()}")
    return done.stdout
