"""Processes in which a library has replaced the clocks or the threads."""

import subprocess
import sys

import pytest

from tests.launch.processes import run, write_script

JOB = """
import time, numpy as np, ringcomm.sync
with ringcomm.sync.connect() as group:
    group.barrier()
    {later}
    time.sleep(0.3 * group.rank)
    assert group.all_reduce(np.ones(3))[0] == 2
    try:
        group.recv(1 - group.rank, timeout=0.05)
    except ringcomm.CollectiveTimeoutError:
        print("timed out")
    group.barrier()
"""
FREEZE = "import freezegun; freezegun.freeze_time('2020-01-01').start()"
PATCH = "from gevent import monkey; monkey.patch_all({})"


@pytest.mark.parametrize(
    ("first", "later"),
    [(FREEZE, ""), ("", FREEZE), (PATCH.format("thread=False, select=False"), "")],
    ids=["frozen first", "frozen later", "gevent with real threads"],
)
def test_calls_end_and_time_out_as_usual(tmp_path, first, later):
    pytest.importorskip("gevent" if "gevent" in first else "freezegun")
    done = run("-n", 2, write_script(tmp_path, first + JOB.format(later=later)))
    assert (done.returncode, done.stdout.count("timed out")) == (0, 2), done.stderr


@pytest.mark.parametrize("options", ["", "thread=False"])
def test_green_threads_are_refused_at_once(options):
    pytest.importorskip("gevent")
    script = PATCH.format(options) + "; import ringcomm; ringcomm.sync.connect()"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ConfigurationError: gevent has replaced" in done.stderr.splitlines()[-1]
