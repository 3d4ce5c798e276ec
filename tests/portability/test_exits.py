"""Each version of Python ends a child of `multiprocessing` in its own way."""

import multiprocessing
import subprocess
import sys

import pytest

SOURCE = """
import functools, multiprocessing, sys
from ringcomm.support import exits

def child(fails):
    exits.at_exit(functools.cache(lambda: print(repr(exits.uncaught_error()), flush=True)))
    if fails:
        raise KeyError("the reason")

if __name__ == "__main__":
    for fails in True, False:
        process = multiprocessing.get_context(sys.argv[1]).Process(target=child, args=[fails])
        process.start()
        process.join()
"""


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_a_childs_exit_handler_learns_of_its_error(tmp_path, method):
    (script := tmp_path / "script.py").write_text(SOURCE)
    done = subprocess.run([sys.executable, script, method], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["KeyError('the reason')", "None"], done.stderr
