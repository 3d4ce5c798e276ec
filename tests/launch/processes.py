"""Running the `ringcomm` command, and finding out what it left behind."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time

import psutil

RINGCOMM = [sys.executable, "-m", "ringcomm"]


def write_script(folder, source, name="script.py"):
    path = folder / name
    path.write_text(textwrap.dedent(source))
    return str(path)


@contextlib.contextmanager
def started(*command, env=None, **options):
    """A process whose output is piped, and which is gone afterwards."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    environment = {k: v for k, v in {**os.environ, **(env or {})}.items() if v is not None}
    command = [str(word) for word in command]
    with subprocess.Popen(command, env=environment, **pipes | options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                family = psutil.Process(process.pid).children(recursive=True)
                process.kill()
                for member in family:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        member.kill()


def finish(process, timeout=90):
    out, err = (
        data.decode(errors="surrogateescape") for data in process.communicate(None, timeout)
    )
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run(*arguments, **options):
    with started(*RINGCOMM, "run", *arguments, **options) as process:
        return finish(process)


def lines(done):
    """The sorted output of a command that must have succeeded."""
    assert done.returncode == 0, done.stdout + done.stderr
    return sorted(done.stdout.splitlines())


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
