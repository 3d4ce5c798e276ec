"""`python -m ringcomm.mpi script.py`, or `-m module`: run it with ringcomm in mpi4py's place."""

import os
import runpy
import sys

from ringcomm.mpi import replace_mpi4py

if __name__ == "__main__":
    sys.argv[:] = sys.argv[1 + (is_module := sys.argv[1:2] == ["-m"]) :]
    if not sys.argv or sys.argv[0].startswith("-"):
        sys.exit("usage: python -m ringcomm.mpi (script.py | -m module) [arguments]")
    replace_mpi4py()
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[: not sys.flags.safe_path] = [os.path.dirname(os.path.realpath(sys.argv[0]))]
        runpy.run_path(sys.argv[0], run_name="__main__")
