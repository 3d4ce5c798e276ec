"""Starting, signalling and reaping processes, on each operating system."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

KILL: int = getattr(signal, "SIGKILL", signal.SIGTERM)
_PIPES = "RINGCOMM_PIPES"


def stop_signals() -> list[int]:
    """The signals that ask a command to end. Under `nohup`, hanging up is not one."""
    names = ["SIGINT", "SIGTERM", "SIGQUIT"]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        names.append("SIGHUP")
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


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
    """Signal what is left of a process group. Windows can only end the leader."""
    with contextlib.suppress(OSError):
        if hasattr(os, "killpg"):
            os.killpg(leader, number)
        else:
            os.kill(leader, signal.SIGTERM)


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


def raise_descriptor_limit() -> None:
    """Allow as many open descriptors as this user may have; the default can be 256."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 10240 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
