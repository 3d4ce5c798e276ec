import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from bench.namespaces import MBIT, available, network

pytestmark = pytest.mark.skipif(not available(), reason="needs root and iproute2")

SINK = """
import socket, sys
family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET
server = socket.create_server((sys.argv[1], 7001), family=family)
print(flush=True)
while True:
    with server.accept()[0] as peer:
        while peer.recv(1 << 20):
            pass
"""
SOURCE = """
import socket, sys, time
with socket.create_connection((sys.argv[1], 7001), float(sys.argv[3])) as peer:
    start = time.monotonic()
    peer.sendall(bytes(int(sys.argv[2])))
    peer.shutdown(socket.SHUT_WR)
    peer.recv(1)
    print(time.monotonic() - start)
"""


def listen(host):
    command = [*host.prefix, sys.executable, "-c", SINK, host.address]
    sink = subprocess.Popen(command, stdout=subprocess.PIPE)
    with sink.stdout:
        sink.stdout.readline()
    return sink


def send(source, target, nbytes, timeout=20):
    arguments = [target.address, str(nbytes), str(timeout)]
    command = [*source.prefix, sys.executable, "-c", SOURCE, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def namespaces_of(pid):
    return list(Path("/run/netns").glob(f"ringcomm-{pid}-*"))


@pytest.mark.parametrize("ipv6", [False, True])
def test_hosts_talk_until_cut_and_again_once_healed(ipv6):
    with network(2, ipv6=ipv6) as (a, b):
        sink = listen(b)
        assert send(a, b, 1_000_000).returncode == 0
        assert 1_000_000 < a.bytes_sent() < 1_200_000
        b.cut()
        assert "timed out" in send(a, b, 1, timeout=0.2).stderr
        b.heal()
        assert send(a, b, 1).returncode == 0
    assert sink.wait(10) == -signal.SIGKILL
    assert not namespaces_of(os.getpid())


@pytest.mark.parametrize(
    "shape",
    [
        {"rate": 40 * MBIT},
        {"flow_rate": 40 * MBIT, "ipv6": True},
        {"flow_rate": 40 * MBIT, "rate": 1000 * MBIT},
    ],
)
def test_shaping_holds_a_transfer_back(shape):
    with network(2, **shape) as (a, b):
        sink = listen(b)
        seconds = float(send(a, b, 1_500_000).stdout)
    sink.wait(10)
    assert seconds > 0.2  # 0.3 s at this rate, less one burst; a busy machine only adds to it


def test_ctrl_c_removes_the_hosts():
    script = """
import time
from bench.namespaces import network
with network(2):
    print(flush=True)
    time.sleep(60)
"""
    with subprocess.Popen(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as owner:
        owner.stdout.readline()
        assert len(namespaces_of(owner.pid)) == 3
        owner.send_signal(signal.SIGINT)
    assert not namespaces_of(owner.pid)
