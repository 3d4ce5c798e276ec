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


LATE_USERS = """
import atexit, multiprocessing.util, os, sys, threading, weakref
import ringcomm.sync

def main():
    def use(who):
        os.write(1, f"{who} {group.all_reduce(1)}\\n".encode())

    atexit.register(use, "handler")
    weakref.finalize(sys, use, "finalizer")
    multiprocessing.util.Finalize(None, use, ["Finalize"], exitpriority=-1)
    threading.Thread(target=lambda: (threading.main_thread().join(), use("thread"))).start()
    group = ringcomm.sync.connect()

if __name__ == "__main__":
    method = sys.argv[1]
    multiprocessing.get_context(method).Process(target=main).start() if method else main()
"""


@pytest.mark.parametrize("method", ["", *multiprocessing.get_all_start_methods()])
def test_a_group_outlasts_threads_handlers_and_finalizers(tmp_path, method):
    (script := tmp_path / "script.py").write_text(LATE_USERS)
    done = subprocess.run([sys.executable, script, method], capture_output=True, text=True)
    expected = {"thread 1", "Finalize 1"}
    if "fork" not in method:  # before Python 3.13, a forked child runs neither
        expected |= {"handler 1", "finalizer 1"}
    assert (done.stderr, expected - set(done.stdout.splitlines())) == ("", set())
