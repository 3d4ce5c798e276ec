"""Starting the programs in `programs/`, on the stand-in or on Open MPI."""

import subprocess
import sys
from pathlib import Path

PROGRAMS = Path(__file__).with_name("programs")


def execute(*command, **options):
    return subprocess.run([*map(str, command)], capture_output=True, text=True, **options)


def launch(ranks, *arguments, **options):
    return execute(sys.executable, "-m", "ringcomm", "run", "-n", ranks, *arguments, **options)


def on_open_mpi(ranks, *arguments, **options):
    mpirun = "mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", ranks
    local = "--mca", "pml", "ob1", "--mca", "btl", "self,sm", "--mca", "mpi_yield_when_idle", 1
    return execute(*mpirun, *local, sys.executable, *arguments, **options)


def output(done):
    assert done.returncode == 0, done.stderr
    return done.stdout
