"""Job control, a scheduler's signals, and the time that ranks get to save their work."""

import os
import signal
import sys
import time

import psutil
import pytest

from tests.launch.processes import RINGCOMM, finish, lines, started, wait_until, write_script

# Prints each signal that it gets. After SIGTERM, it takes argv[1] seconds to save and exit.
SAVER = """
    import os, signal, sys, time
    def note(number, _):
        os.write(1, signal.Signals(number).name.encode() + b"\\n")
        if number == signal.SIGTERM:
            signal.signal(number, signal.SIG_IGN)
            time.sleep(float(sys.argv[1]))
            print("saved")
            sys.exit()
    for name in "TERM", "USR1", "USR2", "XCPU", "URG", "ALRM":
        signal.signal(getattr(signal, "SIG" + name), note)
    print("ready")
    while True:
        time.sleep(0.05)
"""


def savers(tmp_path, seconds, *options):
    script = write_script(tmp_path, SAVER)
    return started(*RINGCOMM, "run", "-n", 2, "--no-prefix", *options, script, seconds, bufsize=0)


def expect(process, line):
    assert [process.stdout.readline().decode().strip() for _ in range(2)] == [line] * 2


def test_a_schedulers_warnings_reach_every_rank_and_the_job_goes_on(tmp_path):
    with savers(tmp_path, 0) as process:
        expect(process, "ready")
        for name in "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGURG", "SIGALRM":
            process.send_signal(getattr(signal, name))
            expect(process, name)
        process.terminate()
        assert finish(process).returncode == 128 + signal.SIGTERM


def test_ranks_can_save_after_a_sigterm_to_every_process_of_the_job(tmp_path):
    with savers(tmp_path, 6) as process:
        expect(process, "ready")
        [subreaper] = psutil.Process(process.pid).children()
        subreaper.send_signal(signal.SIGUSR1)
        subreaper.terminate()
        process.terminate()
        done = finish(process)
    assert done.stdout.split() == ["SIGTERM", "SIGTERM", "saved", "saved"]
    assert "killing" not in done.stderr


def test_ranks_that_outlast_the_shutdown_timeout_are_killed_and_named(tmp_path):
    with savers(tmp_path, 20, "--shutdown-timeout", 0.5) as process:
        expect(process, "ready")
        process.terminate()
        done = finish(process)
    assert "saved" not in done.stdout
    assert "killing ranks 0, 1, still running" in done.stderr


STEPS = """
    import os, sys, time, numpy as np, ringcomm.sync
    def work(group, end=sys.argv[0] + ".end"):
        group.barrier()
        print("ready")
        while not group.all_reduce(np.array(int(os.path.exists(end)))):
            time.sleep(0.02)
        print("done")
    if "RANK" in os.environ:
        with ringcomm.sync.connect() as group:
            work(group)
    else:
        ringcomm.spawn(work, 2)
"""


@pytest.mark.parametrize(
    ("launcher", "pause"),
    [([*RINGCOMM, "run", "-n", 2], 5), ([sys.executable], 0)],
    ids=["run", "spawn"],
)
def test_ctrl_z_stops_the_ranks_and_fg_resumes_them(tmp_path, launcher, pause):
    script, heartbeat = write_script(tmp_path, STEPS), {"RINGCOMM_HEARTBEAT_TIMEOUT": "4"}
    with started(*launcher, script, env=heartbeat, process_group=0, bufsize=0) as process:
        for _ in range(2):
            assert b"ready" in process.stdout.readline()
        parent = psutil.Process(process.pid)
        job = [parent, *parent.children()[0].children()]
        assert len(job) == 3
        for seconds in pause, 0:
            os.killpg(process.pid, signal.SIGTSTP)
            wait_until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in job))
            time.sleep(seconds)
            os.killpg(process.pid, signal.SIGCONT)
            wait_until(lambda: all(each.status() != psutil.STATUS_STOPPED for each in job))
        (tmp_path / "script.py.end").touch()
        assert lines(finish(process)) == ["[0] done", "[1] done"]
