"""`python -m ringcomm.mpi script.py`, or `-m module`: run it with ringcomm in mpi4py's place."""

import os
import runpy
import sys

from ringcomm.mpi import replace_mpi4py


def main(arguments: list[str]) -> None:
    is_module = arguments[:1] == ["-m"]
    sys.argv[:] = arguments[is_module:]
    if not sys.argv or sys.argv[0].startswith("-"):
        sys.exit("usage: python -m ringcomm.mpi (script.py | -m module) [arguments]")
    replace_mpi4py()
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        if not sys.flags.safe_path:
            sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
