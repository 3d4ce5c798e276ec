"""The cost of a `commit` on each kind of state, and the time to recover from the server's faults.

    python -m bench.control --ranks 4

A commit's cost is the median of rank 0's, in a loop. Recovery runs from the fault to the end of the
slowest rank's next commit. Ranks count in the store, to show that nothing is lost or doubled.
"""

import contextlib
import ctypes
import itertools
import json
import multiprocessing
import signal
import statistics
import subprocess
import sys
import time

import click

import ringcomm
from bench import etcd

COMMITS = 300


def rank(address, size, line):
    with ringcomm.sync.connect(address, world_size=size) as group:
        for count in itertools.count(1):
            order, times = line.recv(), [time.monotonic()]
            if order == "reset":  # Linux aborts a connection on a connect to AF_UNSPEC
                sock = group._backend._member.client._connection._channel.sock
                ctypes.CDLL(None).connect(sock.fileno(), bytes(16), 16)
            for _ in range(COMMITS if order == "steady" else 1):
                group.commit()
                times.append(time.monotonic())
            assert group.store.add(str(group.rank)) == count
            line.send(times)


class Job(contextlib.ExitStack):
    def __init__(self, state, servers, size):
        super().__init__()
        self.state, self.servers, self.lines = state, {}, []
        for port in etcd.free_ports(servers):
            self.serve(port)
        address = ",".join(f"127.0.0.1:{port}" for port in self.servers)
        for _ in range(size):
            ours, theirs = multiprocessing.Pipe()
            (process := multiprocessing.Process(target=rank, args=(address, size, theirs))).start()
            self.callback(process.join)
            self.callback(process.kill)
            self.lines.append(ours)

    def serve(self, port):
        """The first of `servers` is the active one, so one that is started again goes last."""
        command = [sys.executable, "-m", "ringcomm", "serve", "--port", str(port)]
        command += ["--state", self.state] if self.state else []
        server = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        self.servers[port] = self.enter_context(server)
        self.callback(server.kill)
        server.stdout.readline()

    def run(self, order):
        for line in self.lines:
            line.send(order)
        return [line.recv() for line in self.lines]

    def commit_seconds(self):
        return statistics.median(b - a for a, b in itertools.pairwise(self.run("steady")[0]))

    def recovery_seconds(self, fault):
        start, port = time.monotonic(), next(iter(self.servers))
        if fault == "reset":
            return max(times[-1] for times in self.run("reset")) - start
        server = self.servers.pop(port)
        server.send_signal(getattr(signal, fault))
        if fault != "SIGSTOP":
            server.wait()
        if not self.servers:
            self.serve(port)
        seconds = max(times[-1] for times in self.run("once")) - start
        if port not in self.servers:
            server.kill()
            server.wait()
            self.serve(port)
        return seconds


@click.command(help=__doc__.splitlines()[0])
@click.option("--ranks", default=4, show_default=True)
@click.option("--repeats", default=3, show_default=True, help="Of each fault.")
@click.option("--only", type=click.Choice(["memory", "sqlite", "etcd"]), help="One kind of state.")
def main(ranks, repeats, only):
    with etcd.scratch() as folder, etcd.running() as members:
        for kind, state, servers, faults in [
            ("memory", None, 1, ["reset"]),
            ("sqlite", f"{folder}/state.db", 1, ["reset", "SIGKILL"]),
            (
                "etcd",
                f"etcd://{','.join(members)}/bench",
                2,
                ["reset", "SIGTERM", "SIGKILL", "SIGSTOP"],
            ),
        ]:
            if only not in (None, kind):
                continue
            with Job(state, servers, ranks) as job:
                job.run("once")
                line = {"state": kind, "commit_ms": round(1000 * job.commit_seconds(), 2)}
                for fault in faults:
                    seconds = sorted(job.recovery_seconds(fault) for _ in range(repeats))
                    line[f"{fault}_ms"] = [round(1000 * each) for each in seconds]
                click.echo(json.dumps(line))


if __name__ == "__main__":
    main()
