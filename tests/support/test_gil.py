"""Telling whether other threads of the process compute."""

import threading
import time

from ringcomm.support import gil


def comes_to(expected):
    """For `False`, this thread computes meanwhile, which must not count."""
    deadline = time.monotonic() + 30
    while (found := gil.others_compute()) != expected and time.monotonic() < deadline:
        time.sleep(0.01) if expected else sum(range(1000))
    return found == expected


def test_a_thread_counts_only_while_it_computes():
    stop = threading.Event()

    def compute():
        while not stop.is_set():
            sum(range(1000))

    (thread := threading.Thread(target=compute)).start()
    try:
        assert comes_to(True)
    finally:
        stop.set()
        thread.join()
    assert comes_to(False)
