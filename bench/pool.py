"""A library's ranks, started once and then kept asleep between their turns."""

import contextlib
import json
import os
import secrets
import select
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import ringcomm
from bench.namespaces import INTERFACE, Host
from ringcomm.support import system

REPOSITORY = Path(__file__).parents[1]
PROGRAMS = Path(sys.executable).parent
LIBRARIES = {
    "ringcomm": "ringcomm",
    "ringcomm-empty": "ringcomm, on group.empty",
    "ringcomm-tcp": "ringcomm, TCP only",
    "ringcomm-torch": "ringcomm, through torch.distributed",
    "gloo": "Gloo",
    "mpi-tcp": "Open MPI, TCP",
    "mpi-shm": "Open MPI, shared memory",
}
BASELINES = {f"ringcomm{suffix}": f"baseline{suffix}" for suffix in ("", "-tcp", "-torch")}
"""What a library is called when it comes from another checkout."""
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
_TIMEOUT = 300.0
_WORKER = [sys.executable, "-m", "bench.worker"]


class Pool:
    def __init__(self, library: str) -> None:
        self.library = library
        self.processes: list[subprocess.Popen[bytes]] = []
        self.sockets: list[socket.socket] = []

    def ask(self, task: Callable[..., object], **arguments: Any) -> list[Any]:
        """Have every rank run a function of `bench.tasks`. The answers are in no set order."""
        for sock in self.sockets:
            sock.sendall(json.dumps([task.__name__, arguments]).encode() + b"\n")
        return self.answers()

    def answers(self) -> list[Any]:
        return [json.loads(self._line(sock)) for sock in self.sockets]

    def _line(self, sock: socket.socket) -> bytes:
        line = b""
        while not line.endswith(b"\n"):
            self.wait_for(sock)
            if not (data := sock.recv(65536)):
                raise RuntimeError(f"a rank of {self.library} failed; its error is above")
            line += data
        return line

    def wait_for(self, sock: socket.socket) -> None:
        deadline = time.monotonic() + _TIMEOUT
        while not select.select([sock], [], [], 1.0)[0]:
            if any(process.poll() is not None for process in self.processes):
                raise RuntimeError(f"a rank of {self.library} failed; its error is above")
            if time.monotonic() > deadline:
                raise TimeoutError(f"{self.library} gave no answer in {_TIMEOUT:.0f} s")

    def stop(self) -> None:
        """Hanging up tells the ranks to leave. One that is stuck in a call is terminated."""
        for sock in self.sockets:
            sock.close()
        deadline = time.monotonic() + 5
        for process in self.processes:
            try:
                process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                process.terminate()
                process.wait()


@contextlib.contextmanager
def start_pool(
    library: str,
    ranks: int | Sequence[Host],
    *,
    imports: Sequence[str] = (),
    checkout: Path | None = None,
    **config: Any,
) -> Iterator[Pool]:
    """Start that many ranks on loopback, or one on each host listed.

    `config` is ringcomm's, and `checkout` is where to import it from, instead of this one.
    """
    hosts, count = ((), ranks) if isinstance(ranks, int) else (ranks, len(ranks))
    backend = "tcp" if library == "ringcomm-tcp" else "auto"
    pool = Pool(library)
    with tempfile.TemporaryDirectory() as directory, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{directory}/socket")
        listener.listen(count)
        job = {
            "library": library,
            "ranks": count,
            "directory": directory,
            "host": hosts[0].address if hosts else "127.0.0.1",
            "imports": imports,
            "checkout": checkout and str(checkout),
            "config": {"backend": backend, "token": secrets.token_hex(16), **config},
        }
        environment = os.environ | ENVIRONMENT | {"BENCH_JOB": json.dumps(job)}
        if hosts:
            environment["GLOO_SOCKET_IFNAME"] = INTERFACE
        try:
            for command in _commands(library, count, hosts):
                pool.processes.append(
                    subprocess.Popen(
                        command, cwd=REPOSITORY, env=environment, stdin=subprocess.DEVNULL
                    )
                )
            for _ in range(count):
                pool.wait_for(listener)
                pool.sockets.append(listener.accept()[0])
            pool.answers()
            yield pool
        finally:
            listener.close()
            pool.stop()


def _commands(library: str, count: int, hosts: Sequence[Host]) -> list[list[str]]:
    if library.startswith("mpi"):
        return [[*mpirun(library, count), *_WORKER]]
    prefixes = [host.prefix for host in hosts] or [[]] * count
    return [[*prefix, *_WORKER, str(rank)] for rank, prefix in enumerate(prefixes)]


def mpirun(library: str, count: int) -> list[str]:
    settings = {
        "pml": "ob1",
        "btl": "self,tcp" if library == "mpi-tcp" else "self,sm",
        "btl_tcp_if_include": "lo",
        # Open MPI spins as it waits: best with a core for each rank, and ruinous without.
        "mpi_yield_when_idle": str(int(count > system.cpu_count())),
    }
    command = [str(PROGRAMS / "mpirun"), "-n", str(count), "--allow-run-as-root"]
    command += ["--oversubscribe", "--bind-to", "none"]
    return command + [word for setting in settings.items() for word in ("--mca", *setting)]


def under_mpirun(module: str, *arguments: str) -> Any:
    """Run `module` on two ranks that share memory, and return the JSON that they print."""
    command = [*mpirun("mpi-shm", 2), sys.executable, "-m", module, *arguments]
    return json.loads(
        subprocess.check_output(command, cwd=REPOSITORY, env=os.environ | ENVIRONMENT)
    )


@contextlib.contextmanager
def beside_mpi() -> Iterator[tuple[Any, ringcomm.sync.ProcessGroup]]:
    """In a rank of `under_mpirun`: mpi4py's module, and a group of the same two processes."""
    import mpi4py

    mpi4py.rc.thread_level = "funneled"  # the default, "multiple", makes it take locks
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    with contextlib.ExitStack() as stack:
        server = None if world.rank else stack.enter_context(ringcomm.RendezvousServer())
        address = world.bcast(server and str(server.address))
        stack.callback(world.Barrier)  # the server outlives its ranks
        yield (
            MPI,
            stack.enter_context(ringcomm.sync.connect(address, rank=world.rank, world_size=2)),
        )
