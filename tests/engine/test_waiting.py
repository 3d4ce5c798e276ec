import threading
from concurrent.futures import Future

import pytest

from ringcomm.engine import BLOCKING, complete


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
