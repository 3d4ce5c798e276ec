"""The stand-in for mpi4py: its answers, the ways to turn it on, and what it says of failures."""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.mpi.jobs import PROGRAMS, execute, launch, output

FAULTS = PROGRAMS / "faults.py"


def line(comment):
    lines = FAULTS.read_text().splitlines()
    (number,) = [n for n, text in enumerate(lines, 1) if text.endswith(f"# {comment}")]
    return f"faults.py:{number}"


def test_every_family_of_calls_gives_numpy_s_answers():
    done = launch(3, "--replace-mpi", PROGRAMS / "known_answers.py")
    assert output(done).count("right") == 3


@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        ("collective_mismatch", 1, ["rank 1: all_reduce(int64[4]", line("mismatch")]),
        ("message_mismatch", 1, ["rank 1 sent int64[4]", "expects float64[4]", line("misfit")]),
        ("exception", 1, ["rank 1 exited", f"line {line('exception').split(':')[1]}, in exc"]),
        ("killed", 137, ["rank 1 was killed by SIGKILL", "in killed"]),
        ("abort", 7, ["rank 1 exited with code 7", "MPI.Abort(7)", line("abort")]),
        ("early_finalize", 1, ["rank 1 has left", line("left")]),
    ],
)
def test_a_failure_ends_the_job_with_its_rank_and_line(fault, code, words):
    done = launch(2, "--replace-mpi", FAULTS, fault)
    assert done.returncode == code
    assert [word for word in words if word not in done.stderr] == [], done.stderr


def test_a_deadlock_is_named_but_not_while_another_thread_or_an_op_may_end_it():
    jobs = {"deadlock": 3, "pair_of_three": 3, "slow_thread": 2, "slow_op": 3}
    with ThreadPoolExecutor() as pool:
        done, pair, *slow = pool.map(lambda it: launch(jobs[it], "--replace-mpi", FAULTS, it), jobs)
    for each in slow:
        output(each)
    assert re.search(rf"deadlock.*\n.*rank 0: waits .*{line('pair')}", pair.stderr), pair.stderr
    assert "rank 2: waits" not in pair.stderr
    assert "deadlock" in done.stderr
    for rank, comment in enumerate(["first", "second", "third"]):
        assert re.search(rf"rank {rank}: waits .*{line(comment)}\b", done.stderr), done.stderr


def test_alone_it_refuses_what_it_cannot_do_and_never_unpickles_if_insecure(tmp_path):
    (script := tmp_path / "alone.py").write_text(
        "import sys, pytest, ringcomm, numpy as np\n"
        "from mpi4py import MPI\n"
        "world = MPI.COMM_WORLD\n"
        "assert (world.size, sys.argv[1:], MPI.get_vendor()[0]) == (1, ['-x'], 'ringcomm')\n"
        "pytest.raises(ringcomm.AuthenticationError, world.allgather, 1).match('insecure')\n"
        "pytest.raises(ringcomm.AuthenticationError, world.sendrecv, 1, 0)\n"
        "pytest.raises(NotImplementedError, world.Spawn, 'x').match('Intracomm.Spawn')\n"
        "pytest.raises(NotImplementedError, MPI.File.Open, world, 'x').match('File.Open')\n"
        "pytest.raises(NotImplementedError, MPI._addressof, world).match('no MPI library')\n"
        "pytest.raises(NotImplementedError, MPI.Intercomm().Igather).match('Intercomm.Igather')\n"
        "pytest.raises(TypeError, world.Send, [np.ones(2), 2, float], 0).match('datatype')\n"
        "pytest.raises(MPI.Exception, world.bcast, 1, root=-3).match('ERR_ROOT')\n"
        "pytest.raises(ValueError, world.Send, [np.ones(2), 3, 'd'], 0).match('has 16')\n"
        "pytest.raises(MPI.Exception, world.Sendrecv, b'ab', 0, 0, bytearray(1)).match('TRUNC')\n"
    )
    insecure = os.environ | {"RINGCOMM_INSECURE": "1"}
    output(execute(sys.executable, "-m", "ringcomm.mpi", script, "-x", env=insecure))


@pytest.mark.mpi4py
def test_every_name_of_mpi4py_is_there_or_is_refused_as_not_implemented():
    output(execute(sys.executable, PROGRAMS / "names.py"))


def test_without_the_flag_a_world_of_one_is_warned_of_and_sitecustomize_still_runs(tmp_path):
    (tmp_path / "mpi4py").mkdir()
    (tmp_path / "mpi4py" / "__init__.py").touch()
    (tmp_path / "mpi4py" / "MPI.py").write_text(
        "Is_initialized = lambda: True\nclass COMM_WORLD:\n    Get_size = lambda: 1\n"
    )
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customized = True")
    (script := tmp_path / "script.py").write_text(
        "import sys\nfrom mpi4py import MPI\nassert MPI.COMM_WORLD and sys.customized"
    )
    path = os.pathsep.join([str(tmp_path), *sys.path])
    done = launch(2, script, env=os.environ | {"PYTHONPATH": path})
    output(done)
    assert done.stderr.count("--replace-mpi") == 2
