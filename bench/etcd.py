"""A real etcd on loopback, for the soak, the benchmarks and the tests."""

import contextlib
import shutil
import socket
import subprocess
import tempfile
import time


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [sock.getsockname()[1] for sock in sockets]


@contextlib.contextmanager
def scratch():
    """Unlike a `TemporaryDirectory`, this folder outlasts a forked child's exit."""
    try:
        yield (folder := tempfile.mkdtemp(prefix="ringcomm-"))
    finally:
        shutil.rmtree(folder)


@contextlib.contextmanager
def running(members=1, scheme="http", flags=()):
    """Yields each member's process, by the `host:port` that it serves clients on."""
    ports, processes = free_ports(2 * members), {}
    peers = [f"http://127.0.0.1:{port}" for port in ports[members:]]
    cluster = ",".join(f"m{index}={peer}" for index, peer in enumerate(peers))
    with scratch() as folder, contextlib.ExitStack() as stack:
        for index, peer in enumerate(peers):
            address = f"127.0.0.1:{ports[index]}"
            options = {"name": f"m{index}", "data-dir": f"{folder}/{index}"}
            options["initial-cluster"] = cluster
            for name in "listen-client-urls", "advertise-client-urls":
                options[name] = f"{scheme}://{address}"
            options["listen-peer-urls"] = options["initial-advertise-peer-urls"] = peer
            command = ["etcd", *(f"--{name}={value}" for name, value in options.items()), *flags]
            log = stack.enter_context(open(f"{folder}/{index}.log", "wb"))
            process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(process.kill)
            processes[address] = process
        deadline = time.monotonic() + 60
        for index, process in enumerate(processes.values()):
            with open(f"{folder}/{index}.log", errors="replace") as log:
                said = ""
                while "ready to serve client requests" not in (said := said + log.read()):
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise RuntimeError(f"etcd did not start:\n{said[-2000:]}")
                    time.sleep(0.02)
        yield processes
