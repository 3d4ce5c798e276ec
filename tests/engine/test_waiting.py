import itertools
import sys
import threading
from concurrent.futures import Future

import pytest

from ringcomm.engine import BLOCKING, complete
from ringcomm.support.event import Event


def test_an_interrupted_wait_for_another_thread_leaves_it_no_lock_to_wait_for():
    interruptions = [KeyboardInterrupt]

    class Interrupted(threading.Condition):
        def __enter__(self):
            super().__enter__()
            if interruptions:
                raise interruptions.pop()

    future, seen = Future(), []
    future._condition = Interrupted()
    with pytest.raises(KeyboardInterrupt):
        complete(BLOCKING.result(future))
    other = threading.Thread(target=lambda: seen.append(future.cancelled()), daemon=True)
    other.start()
    other.join(10)
    assert seen == [True]


def test_waking_the_engine_s_thread_can_be_interrupted_at_any_line():
    for line in itertools.count(1):
        event, lines = Event(), itertools.count(1)

        def interrupt(frame, kind, argument, line=line, lines=lines):
            if next(lines) == line:
                raise KeyboardInterrupt
            return interrupt

        earlier = sys.gettrace()
        try:
            sys.settrace(interrupt)
            event.set()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(earlier)
        event.set()
        assert [event.wait(0), event.wait(0), event.clear(), event.wait(0)] == [1, 1, None, 0]
    assert line > 2
