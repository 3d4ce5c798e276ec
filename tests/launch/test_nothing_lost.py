"""The launcher loses no exit code and no line, and lets a rank's cleaners do their work."""

import importlib.util
import io
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

from ringcomm.launch.console import Console
from tests.launch.processes import alive, run, write_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs SIGCHLD and /dev/shm")


def test_a_rank_fails_the_job_though_sigchld_was_ignored():
    def ignore():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    assert run("--no-python", "sh", "-c", "exit 7", preexec_fn=ignore).returncode == 7


@pytest.mark.parametrize("buffering", [0, -1])
def test_no_line_is_dropped_on_a_non_blocking_pipe(buffering, monkeypatch):
    source, sink = os.pipe()
    os.set_blocking(sink, False)
    received, text = [], b"".join(b"step %d\n" % n for n in range(30_000))

    def read_slowly():
        with open(source, "rb", 0) as pipe:
            while data := pipe.read(1 << 15):
                received.append(data)
                time.sleep(0.002)

    reader = threading.Thread(target=read_slowly)
    reader.start()
    with io.TextIOWrapper(open(sink, "wb", buffering)) as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        console = Console(1, prefix=False)
        for start in range(0, len(text), 5000):
            console.write(0, "stderr", text[start : start + 5000])
        console.log(text.decode())
    reader.join()
    assert b"".join(received) == text + b"ringcomm: " + text + b"\n"


MAKERS = {
    "multiprocessing": """
        from multiprocessing import shared_memory
        name = (kept := shared_memory.SharedMemory(create=True, size=8)).name
    """,
    "torch": """
        import torch
        name = (kept := torch.UntypedStorage(8))._share_filename_cpu_()[1].decode().lstrip("/")
    """,
}


@pytest.mark.parametrize(
    "maker", ["multiprocessing", pytest.param("torch", marks=pytest.mark.frameworks)]
)
def test_the_shared_memory_of_a_killed_rank_is_removed(maker, tmp_path):
    if maker == "torch" and not importlib.util.find_spec("torch"):
        pytest.skip("needs torch")
    ending = """
        import os, time
        assert os.path.exists(f"/dev/shm/{name}")
        if not (child := os.fork()):  # a data loader's worker, which the cleaner waits for too
            time.sleep(100)
        print(name, child)
        os.kill(os.getpid(), 9)
    """
    done = run("--no-prefix", write_script(tmp_path, MAKERS[maker] + ending))
    name, child = done.stdout.split()
    left = Path("/dev/shm", name).exists()
    Path("/dev/shm", name).unlink(missing_ok=True)
    assert (done.returncode, left, alive(int(child))) == (137, False, False)
