"""The paths that macOS and Windows take: natively there, and on Linux through `stand_in`."""

import ast
import asyncio
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ringcomm.support import memory
from tests.ranks import on_ranks

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
SYSTEMS = ["darwin", "windows"] if sys.platform == "linux" else ["native"]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in is for Linux")


def python(system, *args):
    path = os.pathsep.join([str(HERE / "stand_in"), str(ROOT)])
    environment = os.environ | {"STAND_IN": system, "PYTHONPATH": path}
    done = subprocess.run(
        [sys.executable, *args], env=environment, cwd=ROOT, capture_output=True, text=True
    )
    assert "sitecustomize" not in done.stderr, done.stderr  # Python goes on if it fails
    return done


@on_linux
def test_the_stand_in_takes_the_features_away():
    code = """
import socket
from ringcomm.support import memory, system as s
assert s.host_identity() == socket.gethostname()
print(s.HAS_EPOLL, memory.HAS_MEMFD, s.HAS_SENDMSG, type(s.new_event_loop()).__module__)
"""
    assert python("darwin", "-c", code).stdout == "False False True uvloop\n"
    assert python("windows", "-c", code).stdout == "False False False asyncio.unix_events\n"


@pytest.mark.parametrize("system", SYSTEMS)
def test_a_traced_job_runs_loses_a_rank_and_goes_on_without_a_warning(system, tmp_path):
    options = "-n3", "--min-ranks=2", "--no-prefix", f"--trace={tmp_path / 't.json'}"
    done = python(system, "-m", "ringcomm", "run", *options, str(HERE / "tour.py"))
    assert (done.returncode, done.stdout) == (0, "tcp [0] [0, 1]\n" * 2), done.stderr
    assert len(done.stderr.splitlines()) == 2, done.stderr  # the loss, and the trace
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert sum(event["name"] == "broadcast" for event in events) == 3


@pytest.mark.parametrize("system", SYSTEMS)
def test_spawn_raises_a_rank_s_error_and_stops_the_others(system):
    code = """
import time, ringcomm
def main(group):
    assert group.all_gather_object(group.rank) == [0, 1]
    time.sleep(600) if group.rank else {}["planned"]
try:
    ringcomm.spawn(main, 2)
except KeyError as error:
    print(error)
try:
    ringcomm.sync.connect(config="cpu")
except ringcomm.ConfigurationError as error:
    print(error)
"""
    done = python(system, "-c", code)
    assert done.stdout.startswith("'planned'\nBackend.CPU needs shared memory"), done.stderr


def test_a_loop_without_add_reader_is_served_by_the_engine_s_thread():
    class Loop(asyncio.SelectorEventLoop):
        def add_reader(self, *_):
            raise NotImplementedError

    async def main(group):
        await asyncio.sleep(0.02 * group.rank)
        return (await group.all_reduce(np.full(500_000, group.rank + 1))).sum()

    with asyncio.Runner(loop_factory=Loop) as runner:
        assert runner.run(on_ranks(3, main)) == [3_000_000] * 3


@on_linux
def test_keepalive_s_idle_time_is_set_by_its_name_on_macos():
    code = """
import socket
from ringcomm.support import system
socket.TCP_KEEPALIVE = 4  # Linux's number for the idle time
system.enable_keepalive(sock := socket.socket())
print(sock.getsockopt(socket.IPPROTO_TCP, 4))
"""
    assert python("darwin", "-c", code).stdout == "60\n"


@on_linux
def test_ctrl_c_ends_a_wait_on_windows():
    """As there, `interrupt_main` marks the signal and interrupts no system call."""
    code = """
import _thread, concurrent.futures, signal, threading, ringcomm.sync
from ringcomm.transport.service import result_of
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.alarm(20)
with ringcomm.sync.connect() as group:
    for wait in lambda: group.recv(0), lambda: result_of(concurrent.futures.Future()):
        try:
            threading.Timer(0.1, _thread.interrupt_main).start()
            wait()
        except KeyboardInterrupt:
            print("ended")
"""
    done = python("windows", "-c", code)
    assert done.stdout == "ended\n" * 2, done.stderr


@on_linux
@pytest.mark.parametrize("missing", ["memfd_create", "process_vm_readv"])
async def test_a_c_library_that_lacks_a_call_only_costs_speed(missing, monkeypatch):
    class OldLibrary:
        def __getattr__(self, name, libc=memory._libc()):  # noqa: B008
            return getattr(libc, "absent" if name == missing else name)

    async def main(group):
        return (await group.all_gather(np.full(500_000, group.rank + 1))).sum()

    monkeypatch.setattr(memory, "_libc", OldLibrary)
    monkeypatch.setattr(memory, "_process_vm_readv", memory._process_vm_readv.__wrapped__)
    assert await on_ranks(2, main) == [1_500_000] * 2


UNPORTABLE = re.compile(
    r"(uvloop|fcntl|resource|termios|msvcrt|pwd)\b|sys\.platform|select\.(e?poll|kqueue)"
    r"|os\.(fork|register_at|memfd|posix_|sched_|killpg|setsid|gete?uid|fchmod|p(read|write)|uname)"
    r"|socket\.(AF_UNIX|SO_PEERCRED|SO_REUSEPORT|TCP_KEEP|TCP_CONGESTION|send_fds|recv_fds)"
    r"|signal\.(SIG(KILL|STOP|HUP|QUIT|PIPE|CHLD)|alarm|pthread)|/proc/|/dev/"
)


def names_in(node):
    match node:
        case ast.Attribute(value=ast.Name(id=owner), attr=name):
            return [f"{owner}.{name}"]
        case ast.Import(names=names):
            return [each.name for each in names]
        case ast.ImportFrom(module=module, names=names):
            return [f"{module}.{each.name}" for each in names]
        case ast.Constant(value=str(text)) if text.startswith("/"):
            return [text]
    return []


def test_only_the_system_modules_name_what_some_system_lacks():
    users = {
        (path.name, name)
        for path in (ROOT / "ringcomm").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        for name in names_in(node)
        if UNPORTABLE.match(name)
    }
    assert ("processes.py", "os.killpg") in users
    assert {file for file, _ in users} == {
        "files.py",
        "liveness.py",
        "memory.py",
        "processes.py",
        "system.py",
        "users.py",
    }


def test_deadlines_are_all_on_the_system_module_s_clock():
    sources = {path: path.read_bytes() for path in (ROOT / "ringcomm").rglob("*.py")}
    assert not [path for path, text in sources.items() if b"from time import monotonic" in text]


@on_linux
def test_what_the_workflow_runs_everywhere_is_collected_without_uvloop_or_torch():
    workflow = (ROOT / ".github/workflows/ci.yml").read_text()
    paths = re.search(r"PORTABLE: >-\n((?: +tests/.*\n)+)", workflow)[1].split()
    code = "import sys, pytest; sys.modules['torch'] = None; sys.exit(pytest.main(sys.argv[1:]))"
    done = python("windows", "-c", code, "--collect-only", "--assert=plain", "-q", *paths)
    assert done.returncode == 0, done.stdout + done.stderr
