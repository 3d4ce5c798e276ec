"""Starting, signalling and reaping processes, on each operating system."""

import contextlib
import ctypes
import io
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

KILL: int = getattr(signal, "SIGKILL", signal.SIGTERM)
SUSPEND: int | None = getattr(signal, "SIGTSTP", None)
"""What the terminal sends for Ctrl-Z."""
_PIPES = "RINGCOMM_PIPES"
_CLEANER = re.compile(r"\S*torch_shm_manager\s*$|.* -c from \S+\.resource_tracker import main;")


def stop_signals() -> list[int]:
    """The signals that ask a command to end. Under `nohup`, hanging up is not one."""
    names = ["SIGINT", "SIGTERM", "SIGQUIT"]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        names.append("SIGHUP")
    return _signals(*names)


def warning_signals() -> list[int]:
    """The signals with which Slurm, LSF and Grid Engine warn a job that its time is running out."""
    return _signals("SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGURG", "SIGALRM")


def _signals(*names: str) -> list[int]:
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


@contextlib.contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int], object]) -> Iterator[None]:
    """Call `handler` with the number of each of these signals. Only for the main thread."""
    with contextlib.ExitStack() as stack:
        for number in numbers:
            before = signal.signal(number, lambda number, _: handler(number))
            stack.callback(signal.signal, number, before)
        yield


def suspend(signal_others: Callable[[int], object]) -> None:
    """In a handler of `SUSPEND`: stop other processes and this one, and resume them all on `fg`."""
    signal_others(signal.SIGSTOP)  # a process in a session of its own would ignore SIGTSTP
    handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    try:
        signal.raise_signal(signal.SIGTSTP)
    finally:
        signal.signal(signal.SIGTSTP, handler)
        signal_others(signal.SIGCONT)


def start_process(
    command: list[str], environment: Mapping[str, str], pipes: list[int], **streams: Any
) -> "subprocess.Popen[bytes]":
    """Start a process that leads a group of its own, out of reach of the terminal's Ctrl-C."""
    if sys.platform == "win32":
        import msvcrt

        pipes = [msvcrt.get_osfhandle(fd) for fd in pipes]
        for handle in pipes:
            os.set_handle_inheritable(handle, True)
        streams["startupinfo"] = subprocess.STARTUPINFO(lpAttributeList={"handle_list": pipes})
        streams["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP
    else:
        streams |= {"pass_fds": pipes, "start_new_session": True}
    named = {_PIPES: " ".join(map(str, pipes))} if pipes else {}
    return subprocess.Popen(command, env={**environment, **named}, **streams)


def inherited_pipes() -> list[int]:
    """The `pipes` that `start_process` gave this process. Its own children do not get them."""
    pipes = [int(word) for word in os.environ[_PIPES].split()]
    if sys.platform == "win32":
        import msvcrt

        pipes = [msvcrt.open_osfhandle(handle, 0) for handle in pipes]
    for fd in pipes:
        os.set_inheritable(fd, False)
    return pipes


def signal_group(leader: int, number: int) -> None:
    """Signal what is left of a process group, but no cleaner. Windows can only end the leader."""
    if not hasattr(os, "killpg"):
        _signal(os.kill, leader, signal.SIGTERM)
    elif not any(map(is_cleaner, _group_members(leader))):
        _signal(os.killpg, leader, number)
    else:
        signalled: set[int] = set()
        while members := _group_members(leader) - signalled:
            for pid in sorted(members):
                if not is_cleaner(pid):
                    _signal(os.kill, pid, number)
            signalled |= members
            if number != KILL:  # only a kill is repeated, for those that were forked meanwhile
                break


def _signal(send: Callable[[int, int], None], target: int, number: int) -> None:
    with contextlib.suppress(OSError):  # it has ended
        send(target, number)


def is_cleaner(pid: int) -> bool:
    """Whether a process removes others' shared memory once they have ended, and then exits.

    Those are the resource trackers of `multiprocessing` and joblib, and torch's shm manager.
    """
    if sys.platform != "linux":
        return bool(_CLEANER.match(_ps("-ww", "-o", "command=", "-p", str(pid))))
    try:
        words = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
    except OSError:
        return False
    return bool(_CLEANER.match(" ".join([os.path.basename(words[0]), *words[1:]])))


def _group_members(leader: int) -> set[int]:
    members = set()
    with contextlib.suppress(OSError):
        os.killpg(leader, 0)  # usually none is left, and this says so at once
        names = os.listdir("/proc") if sys.platform == "linux" else _ps("-A", "-o", "pid=").split()
        for pid in map(int, filter(str.isdecimal, names)):
            with contextlib.suppress(OSError):
                if os.getpgid(pid) == leader:
                    members.add(pid)
    return members


def _ps(*options: str) -> str:
    try:
        return os.fsdecode(subprocess.run(["ps", *options], capture_output=True).stdout)
    except OSError:
        return ""


def keep_exit_codes() -> None:
    """Undo an inherited SIG_IGN for SIGCHLD, under which every child seems to exit with 0."""
    for number in _signals("SIGCHLD"):
        signal.signal(number, signal.SIG_DFL)


def adopt_orphans() -> None:
    """On Linux, become the parent of every descendant that loses its own."""
    if sys.platform == "linux":
        set_child_subreaper = 36
        ctypes.CDLL(None).prctl(set_child_subreaper, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def children() -> set[int]:
    """On Linux, the children of the main thread, which is the one that adopts orphans."""
    try:
        return set(map(int, Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()))
    except OSError:
        return set()


def reap(child: int, *, kill: bool = False) -> None:
    """Collect a child if it has ended, or end it first."""
    with contextlib.suppress(OSError):
        if kill:
            os.kill(child, KILL)
        os.waitpid(child, 0 if kill else os.WNOHANG)


def ancestors() -> Iterator[tuple[int, dict[str, str]]]:
    """This process, its parent and so on, each with the variables that it was started with.

    It ends at the first process that cannot be read, and so is empty except on Linux.
    """
    pid = os.getpid()
    with contextlib.suppress(OSError):
        while pid and sys.platform == "linux":
            pairs = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
            yield pid, dict(pair.partition("=")[::2] for pair in pairs)
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])


def executable_name(pid: int) -> str:
    """On Linux, the name of the program that a process runs. Empty if it cannot be read."""
    try:
        return Path(f"/proc/{pid}/exe").readlink().name
    except OSError:
        return ""


def input_path() -> str | None:
    """A path by which other processes can open this one's terminal, or on Linux its pipe."""
    if sys.platform == "win32":
        return "CONIN$" if os.isatty(0) else None
    with contextlib.suppress(OSError):
        path = f"/proc/{os.getpid()}/fd/0" if sys.platform == "linux" else os.ttyname(0)
        if (os.isatty(0) or Path(path).is_fifo()) and os.access(path, os.R_OK):
            return path
    return None


@contextlib.contextmanager
def open_exclusively(path: str) -> Iterator[io.FileIO]:
    """Open a terminal or pipe for reading, once no other caller has it. Windows does not wait."""
    with io.FileIO(os.open(path, os.O_RDONLY | getattr(os, "O_NOCTTY", 0))) as file:
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX)
        yield file


def raise_descriptor_limit() -> None:
    """Allow as many open descriptors as this user may have; the default can be 256."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 10240 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
