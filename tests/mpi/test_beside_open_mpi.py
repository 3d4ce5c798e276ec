"""Other people's code, on the stand-in and on Open MPI. `tests/mpi/run` sets this tier up."""

import json
import os
from pathlib import Path

import pytest

from tests.mpi.jobs import PROGRAMS, launch, on_open_mpi, output

pytestmark = [pytest.mark.mpi4py, pytest.mark.timeout(600)]
MODULES = [
    *("cco_obj", "cco_buf", "cco_nb_buf", "cco_vec", "p2p_obj", "p2p_obj_matched", "p2p_buf"),
    *("group", "status", "util_pkl5"),
]
KNOWN_FAILURES = {"testCommLock", "testConstructor", "testToMemory"}
"""docs/mpi.md says why."""


def on_both(ranks, *arguments, **options):
    ours = launch(ranks, "--replace-mpi", "--no-prefix", *arguments, **options)
    theirs = on_open_mpi(ranks, *arguments, **options)
    return [json.loads(output(done).splitlines()[-1]) for done in (ours, theirs)]


def test_mpi4py_s_own_tests():
    tests = Path(os.environ["MPI4PY_SOURCE"]) / "test"
    ours, theirs = on_both(2, PROGRAMS / "upstream.py", tests, *(f"test_{m}" for m in MODULES))
    failed = set(theirs) - set(ours)
    assert {name.rpartition(".")[2] for name in failed} == KNOWN_FAILURES
    assert (len(theirs), len(failed)) == (575, 9)


def test_our_known_answers_are_open_mpi_s():
    assert output(on_open_mpi(3, PROGRAMS / "known_answers.py")).count("right") == 3


@pytest.mark.parametrize("package", ["emcee", "libensemble", "fft", "pylops", "futures"])
def test_a_package_gives_the_same_result(package, tmp_path):
    runner = ["-m", "mpi4py.futures"] * (package == "futures")
    ours, theirs = on_both(3, *runner, PROGRAMS / "packages.py", package, cwd=tmp_path)
    assert any(theirs)
    assert ours == pytest.approx(theirs, abs=1e-9)
